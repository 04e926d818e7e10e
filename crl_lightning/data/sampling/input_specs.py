"""Where an encoder's form meets a source. Text and images part here, and a mismatch is refused."""

from dataclasses import replace

from crl_lightning.augment import ViewsConfig
from crl_lightning.data.decoding.levels import UNDECIDED, Levels
from crl_lightning.data.decoding.store import Squares
from crl_lightning.data.indexing.data_index import DataIndex
from crl_lightning.data.indexing.images import ScoringTransform
from crl_lightning.data.sampling.view_loaders import ViewLoader, build_view_loader
from crl_lightning.data.text.documents import TextTransform
from crl_lightning.data.text.tokens import CHECKED_TOKENS, Tokens
from crl_lightning.data.text.view_loader import TextLoader, Unit
from crl_lightning.errors import UserError
from crl_lightning.networks import InputSpec, TextSpec


def given_spec(form: InputSpec | None, image_size: int | None) -> InputSpec:
    """The one of the two that a DataModule was given."""
    if form is not None:
        return form
    if image_size is None:
        raise UserError("Give an image_size or, for any encoder, form=encoder.form.")
    return int(image_size)


def describe_spec(form: InputSpec) -> str:
    """In a few words."""
    return str(form) if isinstance(form, TextSpec) else f"{form} px"


def training_view_loader(
    data_index: DataIndex, form: InputSpec, views: ViewsConfig, unit: Unit
) -> ViewLoader:
    """`views` apply to images, and `unit` to text."""
    if isinstance(form, TextSpec):
        return TextLoader(data_index.documents, form, unit)
    return build_view_loader(data_index.images, views, form)


def scoring_store(data_index: DataIndex, form: InputSpec, brief: bool = False) -> Squares | Tokens:
    """What loads rows with nothing random: whole, or if `brief`, a long document's beginning."""
    if isinstance(form, TextSpec):
        return replace(data_index.documents.tokens(form), most=CHECKED_TOKENS if brief else None)
    return Squares(data_index.images, form)


def scoring_transform(
    form: InputSpec, levels: Levels | None = UNDECIDED
) -> ScoringTransform | TextTransform:
    """The same for one image or one text of the user's."""
    return TextTransform(form) if isinstance(form, TextSpec) else ScoringTransform(form, levels)
