"""The two vLLM back ends.

- `engine`: `generation=vllm`, an engine inside each training rank;
- `batching`: steps that engine, and lets requests join its batch as they come;
- `server`: `generation=vllm_server`, which places requests on stock `vllm serve` processes, and retries;
- `client`: calls to one server: what it is running, and samples that the right weights have drawn;
- `transfer`: the three ways in which weights reach the servers, also after a fault;
- `sampling`: what both back ends give vLLM and ask of it, and how they read its answers.
"""
