apiVersion: v2
name: gpuplan
description: A planner for shared GPU clusters
type: application
version: 0.2.0
appVersion: "0.2.0"
