"""The rows, tools and rewards that the recipes in `conf/experiment` name.

- `calculator`: a generated task of products, with a calculator and demonstrations of its use.
- `hotpotqa`: an environment in which the model searches for the facts that answer a question.
- `nlvr`: counting shapes in pictures.
"""
