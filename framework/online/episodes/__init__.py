"""Episodes: an agent's calls to the model, from which come the sequences to train on. One turn is the default agent.

- `llm`: what an agent calls. `endpoint` serves it over HTTP.
- `chat`: messages to prompts and samples to messages, with `chat_history`, `chat_prompts` and `chat_parsing`.
- `agents`: finding the agent that `env` names.
- `host`: the event loop on which a rank's agents run; `threads`: where their code that blocks does.
- `driver`: runs a batch of episodes, and gathers their calls for the generation back end as `requests`.
- `watch`, `task_tree`: which episodes are still at work, and for how long they have been.
- `live`: one episode while it runs, with its limits.
- `record`: a finished episode, and how its calls merge into branches.
"""

from framework.online.episodes.chat import ChatFormat, Reply
from framework.online.episodes.episode import EpisodeOver
from framework.online.episodes.llm import LLM

__all__ = ["LLM", "ChatFormat", "EpisodeOver", "Reply"]
