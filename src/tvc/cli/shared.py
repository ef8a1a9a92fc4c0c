"""The options that commands have in common, and opening the model that they name."""

from typing import TYPE_CHECKING, Annotated

from cyclopts import Group, Parameter

from tvc.options import ModelOptions, Options

if TYPE_CHECKING:
    from tvc.model import Model

ModelFlags = Annotated[ModelOptions, Parameter(name="*", group=Group("Model", sort_key=1))]
DecodingFlags = Annotated[Options, Parameter(name="*", group=Group("Prompt and decoding", sort_key=2))]
JsonFlag = Annotated[bool, Parameter(name="--json", help="Print one JSON object and nothing else.")]
DEFAULT_MODEL = ModelOptions()
DEFAULT_DECODING = Options()


def open_model(options: ModelOptions) -> "Model":
    """The model without its weights. A wrong name or family is refused before the slow imports."""
    from tvc.models.checkpoint import find_checkpoint

    checkpoint = find_checkpoint(options.model) if options.model else None

    import huggingface_hub.utils
    import transformers

    from tvc.model import Model

    transformers.logging.set_verbosity_error()
    hub_bars_were_off = huggingface_hub.utils.are_progress_bars_disabled()
    transformers.logging.disable_progress_bar()
    if not hub_bars_were_off:  # a download of many gigabytes should show
        huggingface_hub.utils.enable_progress_bars()
    return Model(options, checkpoint)
