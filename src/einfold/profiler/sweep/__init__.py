"""`einfold profile`: one contraction over a sweep of sizes, types and kernels, in cutlass_profiler's terms."""
