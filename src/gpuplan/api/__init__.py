"""What `import gpuplan` offers: thin wrappers that check their arguments, with results that suit a notebook.

`model` may not import the readers or the drawing, so `Problem` and `Plan` here extend its classes. Planning
and estimating need no pandas, which is therefore imported only when a table is asked for.
"""
