"""The policies that gpuplan is compared with. Each obeys the same rules, swap caps included."""
