"""The rows, tools and rewards that the recipes in `conf/experiment` name.

- `calculator`: a generated task of products, with a calculator and demonstrations of its use.
"""
