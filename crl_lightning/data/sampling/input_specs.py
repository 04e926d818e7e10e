"""Choosing the image or text loader for an input spec. Data of the other kind is refused."""

from dataclasses import replace
from typing import Any

from crl_lightning.augment import ViewsConfig
from crl_lightning.data.decoding.levels import UNDECIDED, Levels
from crl_lightning.data.decoding.store import Squares
from crl_lightning.data.indexing.data_index import DataIndex
from crl_lightning.data.indexing.images import ScoringTransform
from crl_lightning.data.sampling.image_loaders import build_image_loader
from crl_lightning.data.sampling.view_loader import ViewLoader
from crl_lightning.data.text.documents import TextTransform
from crl_lightning.data.text.tokens import CHECKED_TOKENS, Tokens
from crl_lightning.data.text.view_loader import TextLoader, Unit
from crl_lightning.errors import UserError, require
from crl_lightning.networks import ImageSpec, InputSpec, TextSpec


def given_spec(form: InputSpec | None, image_size: int | None) -> InputSpec:
    """Return the input spec from a DataModule's `form` or `image_size` keyword."""
    if form is not None:
        return form
    if image_size is None:
        raise UserError("Give an image_size or, for any encoder, form=encoder.form.")
    return ImageSpec(int(image_size))


def training_view_loader(
    data_index: DataIndex, form: InputSpec, views: ViewsConfig, unit: Unit, transform: Any
) -> ViewLoader:
    """Return the loader of training views. `views` and `transform` apply only to images."""
    if isinstance(form, TextSpec):
        require(transform is None, "A transform is for images. Leave it out for text.")
        return TextLoader(data_index.documents, form, unit)
    return build_image_loader(data_index.images, views, form.size, transform)


def scoring_store(data_index: DataIndex, form: InputSpec, brief: bool = False) -> Squares | Tokens:
    """Return the store of unaugmented inputs. If `brief`, long documents are truncated."""
    if isinstance(form, TextSpec):
        return replace(data_index.documents.tokens(form), most=CHECKED_TOKENS if brief else None)
    return Squares(data_index.images, form.size)


def scoring_transform(
    form: InputSpec, levels: Levels | None = UNDECIDED
) -> ScoringTransform | TextTransform:
    """Return the function that turns one image or text of the user's into an encoder's input."""
    if isinstance(form, TextSpec):
        return TextTransform(form)
    return ScoringTransform(form.size, levels)
