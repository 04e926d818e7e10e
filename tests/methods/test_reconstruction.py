"""The autoencoder against PCA, and the masked autoencoder against timm's own attention mask."""

import json

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import crl_lightning as crl
from crl_lightning.augment import ViewsConfig
from crl_lightning.cli import main
from crl_lightning.data import ViewBatch, load_corpus
from crl_lightning.data.modules.labeled import scoring_loader
from crl_lightning.evaluation.reconstruction import examine
from crl_lightning.methods import Autoencoder, Masked
from crl_lightning.networks import ImageSpec, build_encoder
from crl_lightning.networks.decoders import ConvolutionalDecoder
from crl_lightning.networks.patches import encode_visible, from_patches, pick, to_patches
from crl_lightning.optim import OptimizerConfig
from tests.support import QUICK, checkpoint_of, plain_trainer, tiny_encoder, tiny_vit

pytestmark = pytest.mark.usefixtures("brisk")


def pictures(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.slow
def test_the_linear_recipe_finds_pca_on_faint_grey_images(tmp_path):
    """Digits at an eighth of the contrast, on a bright pattern that dwarfs them."""
    background = np.random.default_rng(0).integers(150, 220, (8, 8))
    images = (background + 2 * load_digits().images[:300]).astype(np.uint8)
    np.save(tmp_path / "faint.npy", images)
    settings = {**QUICK, "data": tmp_path / "faint.npy", "monitor.enabled": False}
    run = crl.pretrain("linear_autoencoder", out=tmp_path / "a", **settings)
    pixels = images.reshape(-1, 64) / 255
    pca = PCA(16).fit(pixels)
    least = np.mean((pca.inverse_transform(pca.transform(pixels)) - pixels) ** 2)
    assert least * 0.999 < run.summary["health/reconstruction_error"] < least * 1.02
    assert run.summary["health/explained"] == pytest.approx(
        pca.explained_variance_ratio_.sum(), abs=0.005
    )
    weight = (
        run.source().restore_method(run.encoder())[0].decoder[0].weight.detach().view(3, 64, 16)
    )
    projector = (weight[0] @ weight[0].pinverse()).numpy()
    assert np.linalg.norm(pca.components_[:12] @ projector, axis=1).min() > 0.99
    codes = np.load(crl.embed(run, data=tmp_path / "faint.npy", out=tmp_path / "e.npz"))
    assert codes["embeddings"].shape == (300, 16)
    assert crl.export(run, out=tmp_path / "e.safetensors").exists()


@pytest.mark.slow
def test_fewer_units_are_active_as_the_penalty_rises():
    corpus, shares = load_corpus("sklearn:digits"), []
    batches = list(scoring_loader(corpus.data, corpus.pretrain_rows, ImageSpec(8), "cpu"))
    for sparsity in (0.01, 0.06, 0.1):
        encoder = tiny_encoder(norm=False)
        method = Autoencoder(encoder, OptimizerConfig(lr=0.02), 32, "linear", sparsity=sparsity)
        data = method.datamodule(corpus, image_size=8, views=ViewsConfig(enabled=False))
        plain_trainer(max_steps=200).fit(method, data)
        scores, _ = examine(method, batches, torch.from_numpy(corpus.data.hashes))
        assert scores["explained"] > 0.3
        shares.append(scores["active"])
    assert shares[0] > 1.3 * shares[1] > 1.3**2 * shares[2]


def test_an_ordered_code_finds_the_principal_axes_in_order():
    torch.manual_seed(0)
    axes = torch.randn(48, 48).svd().U[:3]
    images = ((torch.randn(256, 3) * torch.tensor([0.8, 0.4, 0.2])) @ axes + 0.5).view(-1, 3, 4, 4)
    encoder = build_encoder("linear", 4, args={"width": 3})
    method = Autoencoder(encoder, code_dim=None, decoder="linear", ordered=True)
    method.adapt(images)
    optimizer = torch.optim.Adam(method.parameters(), 0.03)
    for _ in range(500):
        optimizer.zero_grad()
        method.compute_loss(images[None]).backward()
        optimizer.step()
    found = F.normalize(method.decoder[0].weight.T)
    assert (found * axes).sum(dim=1).abs().min() > 0.97


def test_denoising_shows_noise_and_asks_for_the_clean_image():
    method, images = Autoencoder(tiny_encoder(norm=False), noise=0.2), pictures(50, 3, 8, 8)
    seen = []
    method.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    loss = method.loss_of(ViewBatch(images[None], torch.arange(50)))
    assert float((seen[0] - images).std()) == pytest.approx(0.2, rel=0.03)
    restored = method.decode(method.code(method.encoder(seen[0])))
    torch.testing.assert_close(loss, F.mse_loss(restored, images) / 0.25**2)


@given(st.integers(4, 70), st.integers(1, 40))
def test_the_decoder_fills_any_size(size, width):
    assert ConvolutionalDecoder(3, size, width)(torch.zeros(2, 3)).shape == (2, 3, size, size)


@given(st.integers(1, 5), st.integers(1, 4))
def test_patches_are_torchs_own(grid, patch):
    images = pictures(2, 3, grid * patch, grid * patch)
    patches = to_patches(images, patch)
    unfolded = F.unfold(images, patch, stride=patch).unflatten(1, (3, -1))
    assert torch.equal(patches, unfolded.permute(0, 3, 2, 1).flatten(2))
    assert torch.equal(from_patches(patches, patch), images)


@pytest.mark.parametrize(
    "args", [{}, {"class_token": False, "global_pool": "avg"}, {"reg_tokens": 2, "pre_norm": True}]
)
def test_leaving_patches_out_equals_masking_their_attention(args):
    encoder, images = tiny_vit(**args), pictures(3, 3, 8, 8)
    vit, visible = encoder.backbone, pictures(3, 16).argsort()[:, :5]
    first = vit.num_prefix_tokens
    places = torch.cat([torch.arange(first).expand(3, -1), first + visible], dim=1)
    allowed = torch.full((3, first + 16), -torch.inf).scatter(1, places, 0)
    expected = pick(vit.forward_features(images, attn_mask=allowed[:, None, None]), places)
    torch.testing.assert_close(encode_visible(encoder, images, visible), expected)


@pytest.mark.parametrize("normalized", [True, False])
def test_only_visible_patches_are_seen_and_only_hidden_ones_scored(normalized):
    method = Masked(tiny_vit(), normalize_targets=normalized)
    images, keys = pictures(400, 3, 8, 8).requires_grad_(), torch.arange(400)
    made = method.reconstruct(images, keys)
    hidden = to_patches((made.shown - images).abs() > 1e-6, 2).any(dim=2)
    assert (hidden.sum(dim=1) == 12).all()
    assert (hidden.float().mean(dim=0) - 0.75).abs().max() < 0.08
    (gradient,) = torch.autograd.grad(made.predictions.square().sum(), images)
    assert torch.equal(to_patches(gradient, 2).ne(0).any(dim=2), ~hidden)

    truth, restored = (to_patches(method.encoder.normalized(x), 2) for x in (images, made.restored))
    scale = truth.var(dim=2, correction=0, keepdim=True) + 1e-6 if normalized else 1
    errors = ((restored - truth).square() / scale).mean(dim=2)
    assert errors[~hidden].max() < 1e-8
    method.keys_of = lambda _: keys
    torch.testing.assert_close(method.compute_loss(images[None]), errors[hidden].mean())


@pytest.mark.parametrize(
    "build",
    [
        lambda: Masked(tiny_vit()),
        lambda: Autoencoder(tiny_encoder(norm=False), sparsity=1, noise=1),
    ],
)
def test_chunks_give_the_whole_batchs_gradient(build):
    gradients = []
    for size in (None, 4):
        method = build()
        method.encoder.chunk_size = size
        method.loss_of(ViewBatch(pictures(1, 10, 3, 8, 8), torch.arange(10))).backward()
        gradients.append({name: weight.grad for name, weight in method.named_parameters()})
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
def test_a_masked_run_has_bounds_but_no_positives_and_exports_a_plain_vit(photos, tmp_path):
    settings = {**QUICK, "method": "masked", "encoder_args.depth": 1, "max_steps": 2}
    run = crl.pretrain(data=photos, out=tmp_path / "a", **settings)
    config, summary = checkpoint_of(run)["config"], run.summary
    assert (config["views"]["jitter"], config["views"]["flip"]) == (0, 0.5)
    assert summary["bound/L_mu"] <= summary["bound/lemma_bound"]
    assert not {"health/retrieval", "bound/L_aug_k"} & summary.keys()
    positions = F.normalize(run.source().encoders().untrained.backbone.pos_embed[0, 1:], dim=1)
    assert positions[0] @ positions[1] > max(0.9, positions[0] @ positions[-1])
    again = crl.diagnose(run, out=tmp_path / "b").summary
    assert again["health/explained"] == pytest.approx(summary["health/explained"])
    weights = torch.load(crl.export(run, out=tmp_path / "vit.pt"))
    exec("\n".join(json.loads((tmp_path / "vit.pt.json").read_text())["constructor"]), names := {})
    assert type(names["model"]) is timm.models.VisionTransformer
    names["model"].load_state_dict(weights, strict=True)
    after = crl.pretrain(init_from=run, method="simclr", epochs=0, out=tmp_path / "c", **QUICK)
    assert checkpoint_of(after)["config"]["views"]["jitter"] == 0.8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("masked --encoder small_cnn", "needs a plain ViT"),
        ("masked --encoder timm:test_resnet", "needs a plain ViT"),
        ("masked --encoder timm:test_vit --image_size 40", "do not fill 40 pixels"),
        ("masked --image_size 30", "Use --image_size 32"),
        ("masked --encoder timm:test_vit --image_size 16", "hides 1 of 1 patch"),
        ("masked --method.mask_ratio 0", "use above 0 and below 1"),
        ("masked --method.mask_ratio 1", "use above 0 and below 1"),
        ("masked --method.mask_ratio 75", "use above 0 and below 1"),
        ("masked --method.decoder_width 30", "a multiple of 4"),
        ("autoencoder --image_size 4", "can simply copy"),
        ("autoencoder --method.code_dim 0", "must be positive"),
        ("autoencoder --method.sparsity -1", "use 0 or more"),
        ("autoencoder --method.noise 25", "use 0 to 1"),
        ("autoencoder --encoder linear --encoder_args.width 0", "use 1 or more"),
        ("autoencoder --encoder linear --encoder_args.depth 2", "Cannot build linear"),
    ],
)
def test_a_mistake_is_refused_before_training(photos, tmp_path, capsys, flags, message):
    out = tmp_path / "a"
    assert main(["--data", str(photos), "--out", str(out), "--method", *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not out.exists()


def test_the_default_vit_fits_any_size():
    for size in range(16, 225):
        chosen = Masked.default_network(size, "cpu")
        assert chosen["image_size"] % chosen["encoder_args"]["patch_size"] == 0
        assert abs(chosen["image_size"] - size) <= size / 10
    assert build_encoder(chosen["encoder"], 224, args=chosen["encoder_args"]).width == 384
