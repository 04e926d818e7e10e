"""Where an encoder's form meets a source. Text and images part here, and a mismatch is refused."""

from dataclasses import replace

from crl_lightning.augment import ViewsConfig
from crl_lightning.data.catalog import Catalog
from crl_lightning.data.feeds import Feed, build_feed
from crl_lightning.data.images import ScoringTransform
from crl_lightning.data.levels import UNDECIDED, Levels
from crl_lightning.data.store import Squares
from crl_lightning.data.text.documents import TextTransform
from crl_lightning.data.text.feed import TextFeed, Unit
from crl_lightning.data.text.tokens import CHECKED_TOKENS, Tokens
from crl_lightning.errors import UserError
from crl_lightning.networks import Form, TextForm


def given_form(form: Form | None, image_size: int | None) -> Form:
    """The one of the two that a DataModule was given."""
    if form is not None:
        return form
    if image_size is None:
        raise UserError("Give an image_size or, for any encoder, form=encoder.form.")
    return int(image_size)


def describe_form(form: Form) -> str:
    """In a few words."""
    return str(form) if isinstance(form, TextForm) else f"{form} px"


def training_feed(catalog: Catalog, form: Form, views: ViewsConfig, unit: Unit) -> Feed:
    """`views` apply to images, and `unit` to text."""
    if isinstance(form, TextForm):
        return TextFeed(catalog.documents, form, unit)
    return build_feed(catalog.images, views, form)


def scoring_store(catalog: Catalog, form: Form, brief: bool = False) -> Squares | Tokens:
    """What loads rows with nothing random: whole, or if `brief`, a long document's beginning."""
    if isinstance(form, TextForm):
        return replace(catalog.documents.tokens(form), most=CHECKED_TOKENS if brief else None)
    return Squares(catalog.images, form)


def scoring_transform(
    form: Form, levels: Levels | None = UNDECIDED
) -> ScoringTransform | TextTransform:
    """The same for one image or one text of the user's."""
    return TextTransform(form) if isinstance(form, TextForm) else ScoringTransform(form, levels)
