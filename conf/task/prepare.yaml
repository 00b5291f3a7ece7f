# Download the models and tokenize the data, without a GPU, so that training needs no network.
name: prepare
