"""The two vLLM back ends. Both ask for samples, and read them, through `sampling`, and refuse what `families` lists.

`generation=vllm`, an engine inside each training rank:

- `engine`: the back end;
- `memory`: the share of a GPU that will still be free once the optimizer has its state;
- `startup`: starts and stops the engine without disturbing the trainer;
- `tempering`: the temperature, applied so that the log-probs follow it and cover the whole vocabulary.

`generation=vllm_server`, stock `vllm serve` processes:

- `server`: the back end, and its retries;
- `needs`: what the rest of the config asks of the servers;
- `dispatch`: requests in the background, and the server for each;
- `completions`: one request, and the proof that the right weights answered it;
- `weights`: updates, and the same weights again after a fault;
- `client`: HTTP calls to one server;
- `server_info`: what a server is running, and whether the policy fits it;
- `transfer`: the three ways in which weights reach the servers.
"""
