"""The cluster, its workloads, problems and plans, and the rules and score that judge a plan."""
