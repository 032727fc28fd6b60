"""Answers a prompt. A model with a chat template takes it as a user's message, and any other continues it."""

import argparse

from bitlathe.commands import _options
from bitlathe.commands._answer import Answer, has_template, system_messages
from bitlathe.commands._loading import check_text_libraries, load
from bitlathe.commands._terminal import write_json
from bitlathe.errors import InvalidValue
from bitlathe.text._files import opened


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _options.add_model(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="The text, or - for standard input")
    parser.add_argument("--raw", action="store_true", help="Continue the prompt as it stands, with no chat template")
    _options.add_answering(parser, max_tokens=256)


def run(options: argparse.Namespace) -> None:
    check_text_libraries()
    settings, prompt = _options.answering(options), options.prompt
    if prompt == "-":
        with opened("-") as file:
            prompt = file.read()
    llm = load(options.model, **_options.loading(options))
    if has_template(llm) and not options.raw:
        messages = [*system_messages(options.system), {"role": "user", "content": prompt}]
        answer = Answer(llm, len(llm.tokenizer.encode_chat(messages)))
        pieces = llm.chat(messages, stream=True, **settings)
    elif options.system is not None:
        cause = "--raw leaves it out" if options.raw else "the model has none"
        raise InvalidValue(f"--system needs a chat template, but {cause}; put that text in the prompt")
    else:
        answer = Answer(llm, len(tokens := llm.tokenizer.encode(prompt)))
        pieces = llm.stream(tokens, **settings)
    answer.take(pieces, shows_text=not options.json)
    if options.json:
        write_json(answer.report())
    answer.show_speed()
