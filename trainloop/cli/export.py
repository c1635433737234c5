"""`trainloop export`: writes one module's weights as a safetensors file."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from trainloop import secrets
from trainloop.checkpoint import files, places
from trainloop.checkpoint.manifest import MODEL_FILE
from trainloop.config import url_scheme
from trainloop.errors import UsageError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="PATH")
    parser.add_argument(
        "out", metavar="OUT", help=f"NAME.safetensors, or a folder to put {MODEL_FILE} in"
    )
    parser.add_argument(
        "--module",
        default="model",
        metavar="NAME",
        help="an attribute of the Trainer, or a part of one, such as ema.module",
    )


def run(options: Namespace) -> int:
    if scheme := url_scheme(options.out):
        raise UsageError(
            f"trainloop cannot write to a URL ({scheme}://). Export to a folder, and copy that."
        )
    places.check_exists(checkpoint := options.checkpoint)
    out = Path(options.out).expanduser()
    if out.suffix != ".safetensors":
        out /= MODEL_FILE
    if out.exists():
        raise UsageError(f"{out} exists already. Remove it, or choose another name.")

    from torch import Tensor

    from trainloop.checkpoint import tensor_file
    from trainloop.checkpoint.weights import read_weights

    weights = read_weights(checkpoint, options.module)
    tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    try:
        files.make_folder(out.parent)
        files.replace(out, tensor_file.chunks(tensors))
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}") from None
    print(f"Wrote {len(tensors)} tensors of {secrets.hide(checkpoint)} to {out}.")
    if left_out := [name for name in weights if name not in tensors]:
        some = ", ".join(left_out[:3]) + (", ..." if len(left_out) > 3 else "")
        print(f"Left out {len(left_out)} entries, frozen and not saved or no tensors: {some}")
    return 0
