"""Chat with a model that `build.py` saved. It needs no compiler, no checkpoint and no torch."""

import sys
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from os.path import commonprefix
from typing import NoReturn

import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import hidet
from hidet import HidetValueError
from hidet.runtime import CompiledApp, load_compiled_app

# The version of the app's graphs and attributes.
FORMAT = 1


class Generator:
    """Greedy generation, for one sequence at a time. What a prompt shares with the last one is not computed again."""

    def __init__(self, app: CompiledApp) -> None:
        if (found := app.attributes.get("format")) != FORMAT:
            raise HidetValueError(f"expected a chat app of format {FORMAT}, not {found}; build it again")
        self._prefill, self._decode = app.graphs["prefill"], app.graphs["decode"]
        self._inputs = [hidet.zeros(spec.shape, spec.dtype) for spec in self._decode.inputs]
        self._state = self._inputs[0].numpy()
        self._cached: list[int] = []
        self.capacity = self._inputs[1].numpy().shape[2]

    def generate(self, prompt: Sequence[int]) -> Iterator[int]:
        """The tokens that follow `prompt`, until the caches are full."""
        if not 0 < len(prompt) <= self.capacity:
            raise HidetValueError(f"a prompt needs from 1 to {self.capacity} tokens, not {len(prompt)}")
        known = len(commonprefix([self._cached, list(prompt[:-1])]))  # noqa: RUF071 - of lists, not of paths
        cached = self._cached = list(prompt[:known])
        self._state[:] = prompt[-1], known
        if len(prompt) - known > 1:
            self._prefill.run_async([*self._inputs, np.array(prompt[known:], np.int64)])
        else:
            self._decode.run_async(self._inputs)
        cached += prompt[known:]
        while True:
            yield (token := self._state.item(0))
            if len(cached) == self.capacity or self._cached is not cached:  # or another prompt has taken them over
                return
            self._decode.run_async(self._inputs)
            cached.append(token)


def _refuse(message: str) -> NoReturn:
    raise HidetValueError(f"the chat template refuses these messages: {message}")


class Chat:
    """A conversation. A model with no chat template, such as GPT-2, continues each text on its own."""

    def __init__(self, app: CompiledApp, system: str | None = None) -> None:
        self._generator, self._attributes = Generator(app), app.attributes
        self._tokenizer = Tokenizer.from_str(app.attributes["tokenizer"])
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        source = app.attributes["chat_template"]
        self._template = None if source is None else environment.from_string(source, {"raise_exception": _refuse})
        if system is not None and source is None:
            raise HidetValueError("this model has no chat template, so it takes no system message")
        self.messages = [] if system is None else [{"role": "system", "content": system}]

    def reply(self, text: str, limit: int | None = None) -> Iterator[str]:
        """The answer to `text`, piece by piece, in at most `limit` tokens."""
        messages = [*self.messages, {"role": "user", "content": text}]
        if self._template is not None:
            special = self._attributes["special_tokens"]
            text = self._template.render(messages=messages, add_generation_prompt=True, **special)
        prompt = self._tokenizer.encode(text, add_special_tokens=self._template is None).ids
        stream, stops, answer = DecodeStream(skip_special_tokens=True), self._attributes["stop_tokens"], ""
        for token in takewhile(lambda token: token not in stops, islice(self._generator.generate(prompt), limit)):
            if piece := stream.step(self._tokenizer, token):  # a character may take several tokens
                answer += piece
                yield piece
        self.messages = [*messages, {"role": "assistant", "content": answer}]


def _lines() -> Iterator[str]:
    try:
        while True:
            if line := input("> " if sys.stdin.isatty() else ""):
                yield line
    except EOFError:
        return


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("app", help="the file that build.py wrote")
    parser.add_argument("messages", nargs="*", help="what to say; by default, each line of standard input")
    parser.add_argument("--system", help="the system message")
    parser.add_argument("--max-tokens", type=int, default=512, help="in each answer (%(default)s)")
    arguments = parser.parse_args()
    if arguments.max_tokens < 1:
        parser.error("--max-tokens must be at least 1")
    try:
        chat = Chat(load_compiled_app(arguments.app), arguments.system)
        for text in arguments.messages or _lines():
            for piece in chat.reply(text, arguments.max_tokens):
                print(piece, end="", flush=True)
            print()
    except hidet.HidetError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
