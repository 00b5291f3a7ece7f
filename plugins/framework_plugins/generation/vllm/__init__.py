"""The two vLLM back ends.

- `engine`: `generation=vllm`, an engine inside each training rank;
- `server`: `generation=vllm_server`, which places requests on stock `vllm serve` processes, and retries;
- `client`: calls to one server: what it is running, and samples that the right weights have drawn;
- `transfer`: the three ways in which weights reach the servers, also after a fault;
- `sampling`: what both back ends ask of vLLM, and how they read its answers.
"""
