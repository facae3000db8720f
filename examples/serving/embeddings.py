"""Serve sentence embeddings from a saved file. Every request has a thread, and they all share one graph.

    hidet compile all-MiniLM-L6-v2/onnx/model.onnx -o minilm.hidet
    python examples/serving/embeddings.py minilm.hidet --tokenizer all-MiniLM-L6-v2/tokenizer.json
    curl -d '{"texts": ["A cat sat.", "Stocks fell."]}' http://127.0.0.1:8000

With no tokenizer, send `{"input_ids": [[101, 1037, 4937, 102]]}`. It listens on this machine alone.
"""

import argparse
import contextlib
import json
from collections.abc import Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hidet

MOST_BYTES, MOST_SENTENCES = 1 << 20, 256


class Embedder:
    """A BERT-like encoder. It needs no lock: each call has its own workspace, and its outputs are its own."""

    def __init__(self, path: str) -> None:
        self._model = hidet.load_compiled_graph(path)

    def __call__(self, sentences: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """For each list of token ids, the mean of its tokens' states, scaled to length 1."""
        if not 0 < len(sentences) <= MOST_SENTENCES:
            raise ValueError(f"send from 1 to {MOST_SENTENCES} sentences")
        if not all(sentence and all(type(token) is int and token >= 0 for token in sentence) for sentence in sentences):
            raise ValueError("a sentence is a list of one or more token ids")
        lengths = np.array([len(sentence) for sentence in sentences])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = [token for sentence in sentences for token in sentence]
        feeds = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
        states, *_ = self._model.run({name: feeds[name] for name in self._model.input_names}).values()
        total = (states * mask[:, :, None]).sum(axis=1)
        embeddings: NDArray[np.float32] = total / np.linalg.norm(total, axis=1, keepdims=True)
        return embeddings


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port: int, embed: Embedder, tokenizer: Any) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.embed, self.tokenizer = embed, tokenizer


class Handler(BaseHTTPRequestHandler):
    server: Server

    def do_POST(self) -> None:
        try:
            status, answer = HTTPStatus.OK, {"embeddings": self.server.embed(self._sentences()).tolist()}
        except (ValueError, TypeError, OverflowError) as error:  # the model's refusals are among these
            status, answer = HTTPStatus.BAD_REQUEST, {"error": str(error)}
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _sentences(self) -> Sequence[Sequence[int]]:
        if not 0 < (length := int(self.headers.get("Content-Length", 0))) <= MOST_BYTES:
            raise ValueError(f"send from 1 to {MOST_BYTES} bytes of JSON")
        match json.loads(self.rfile.read(length)):
            case {"input_ids": list(sentences)}:
                return sentences
            case {"texts": list(texts)} if self.server.tokenizer:
                return [encoding.ids for encoding in self.server.tokenizer.encode_batch(texts)]
        raise ValueError('send {"input_ids": [[...]]}, or {"texts": [...]} to a server that has a tokenizer')


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve sentence embeddings from a saved file.")
    parser.add_argument("model", help="a file that `hidet compile` saved")
    parser.add_argument("--tokenizer", help="the model's tokenizer.json; needs the package `tokenizers`")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free")
    arguments, tokenizer = parser.parse_args(), None
    if arguments.tokenizer:
        from tokenizers import Tokenizer  # noqa: PLC0415 - optional

        tokenizer = Tokenizer.from_file(arguments.tokenizer)
        tokenizer.no_padding()
    with Server(arguments.port, Embedder(arguments.model), tokenizer) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
