# What all back ends share.
max_new_tokens: ${demo:12,512}
temperature: 1.0
top_p: 1.0
