# Whole sequences as the rows of a [batch, length] tensor.
name: padded
