"""A small member of each family of timm and torchvision, with random weights."""

from functools import partial

import timm
import torch
import torchvision
from torch.export import Dim

from tests.e2e.pytorch.exporting.cases import Case, Function, stirred

TIMM = """
    test_resnet test_vit test_vit3 test_convnext2 test_efficientnet_evos test_efficientnet_gn test_nfnet test_byobnet
    test_mambaout swin_tiny_patch4_window7_224 swinv2_cr_tiny_224 levit_128s mobilevit_xxs mobilevitv2_050
    xcit_nano_12_p16_224 edgenext_xx_small efficientvit_b0 efficientvit_m0 efficientformerv2_s0 fastvit_t8
    ghostnetv2_100 eca_halonext26ts lambda_resnet26rpt_256 eca_botnext26ts_256 coat_lite_tiny convit_tiny
    crossvit_tiny_240 eva02_tiny_patch14_224 gcvit_xxtiny maxvit_pico_rw_256 pit_ti_224 poolformer_s12 pvt_v2_b0
    repvit_m0_9 resnest14d skresnet18 tf_mixnet_s tf_efficientnet_cc_b0_4e tiny_vit_5m_224 volo_d1_224 gmlp_ti16_224
    sequencer2d_s mvitv2_tiny hiera_tiny_224 nest_tiny davit_tiny focalnet_tiny_srf twins_svt_small tnt_s_patch16_224
    beit_base_patch16_224 cait_xxs24_224 resnetv2_18 resnetblur18 tresnet_m convnextv2_atto inception_next_atto
    starnet_s050 shvit_s1 swiftformer_xs fasternet_t0 dpn48b mobilenetv4_hybrid_medium vit_relpos_small_patch16_224
    vit_small_patch16_dinov3 rexnet_100 ecaresnet26t gcresnext26ts bat_resnext26ts visformer_tiny vitamin_small_224
    dla46_c
"""
CLASSIFIERS = "squeezenet1_1 shufflenet_v2_x0_5 mobilenet_v3_small googlenet mnasnet0_5 regnet_y_400mf swin_v2_t"
# Decomposing takes several times as long as exporting, and leaves only the core operators.
DECOMPOSED_EVERY = 4


def cases():
    for at, name in enumerate(TIMM.split()):
        yield name, partial(_of_timm, name), at % DECOMPOSED_EVERY == 0
    for at, name in enumerate([*CLASSIFIERS.split(), "lraspp_mobilenet_v3_large", "deeplabv3_mobilenet_v3_large"]):
        yield name, partial(_of_torchvision, name, (1, 3, 64, 64)), at % DECOMPOSED_EVERY == 0
    yield "s3d", partial(_of_torchvision, "s3d", (1, 3, 16, 224, 224)), False
    for name in ("test_resnet", "test_vit", "test_convnext2", "swin_tiny_patch4_window7_224", "mobilevit_xxs"):
        yield f"{name}-dynamic", partial(_with_dynamic_batch, name), False
    yield "resnet18-dynamic", _with_dynamic_sides, True
    yield "mc3_18", partial(_of_torchvision, "mc3_18", (1, 3, 4, 32, 32)), False
    yield "swin3d_t", partial(_of_torchvision, "swin3d_t", (1, 3, 4, 64, 64)), False
    yield "raft_small", _optical_flow, False


def _case(model, shape):
    return Case(Function(lambda m, x: m.net(x), net=stirred(model)), (torch.randn(shape),))


def _of_timm(name):
    model = timm.create_model(
        name, num_classes=10, **({"depth": 2} if name.startswith(("beit", "vit_", "cait")) else {})
    )
    return _case(model, (1, *model.default_cfg["input_size"]))


def _with_dynamic_batch(name):
    case = _of_timm(name)
    first, later = (torch.randn(batch, *case.inputs[0].shape[1:]) for batch in (2, 3))
    return Case(case.module, (first,), ({0: Dim("batch", max=3)},), [(later,)])


def _with_dynamic_sides():
    module, sides = (
        _of_torchvision("resnet18", (1,)).module,
        {axis: Dim(f"side{axis}", min=64, max=128) for axis in (2, 3)},
    )
    return Case(module, (torch.randn(1, 3, 64, 96),), (sides,), [(torch.randn(1, 3, 77, 128),)])


def _of_torchvision(name, shape):
    extra = {"weights_backbone": None} if name.endswith("v3_large") else {}
    return _case(torchvision.models.get_model(name, num_classes=10, **extra), shape)


def _optical_flow():
    net = stirred(torchvision.models.get_model("raft_small"))
    return Case(Function(lambda m, a, b: m.net(a, b, 2), net=net), tuple(torch.rand(2, 1, 3, 128, 128)))
