"""OpenAI's HTTP API over `bl.LLM`.

A request passes `_access`, is validated by `_bodies`, becomes tokens and options in `_prompts`, runs in `_driver`, and
is answered by `_replies`. `_app` lists the routes.
"""
