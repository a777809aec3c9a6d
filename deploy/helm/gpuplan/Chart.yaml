apiVersion: v2
name: gpuplan
description: A planner for shared GPU clusters
type: application
version: 0.1.0
appVersion: "0.1.0"
