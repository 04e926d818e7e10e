import copy
import pickle

from torch import nn

from crl_lightning.networks import Encoder, ImageEncoder, ImageSpec, TextEncoder


def test_the_base_class_makes_an_image_encoder():
    encoder = Encoder(nn.Flatten(), image_size=4)
    for each in (encoder, copy.deepcopy(encoder), pickle.loads(pickle.dumps(encoder))):
        assert (type(each), each.form, each.width) == (ImageEncoder, ImageSpec(4), 48)
    assert not issubclass(TextEncoder, ImageEncoder)


def test_the_input_spec_follows_the_loaded_normalisation():
    encoder, raw = Encoder(nn.Flatten(), 4), Encoder(nn.Flatten(), 4, mean=[0] * 3, std=[1] * 3)
    assert encoder.form.normalizes
    encoder.load_state_dict(raw.state_dict())
    assert encoder.form == ImageSpec(4, (0, 0, 0), (1, 1, 1))
    assert not encoder.form.normalizes
