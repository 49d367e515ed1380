"""OMG's flags and AIPP files, before a service is involved."""

import shlex
from pathlib import Path

import pytest

from opforge import Check, InputError
from opforge.omg import aipp, flags, models
from opforge.omg.shapes import with_the_models_names
from tests.opforge.client.helpers import command

RGB = "aipp_mode: static input_format: RGB888_U8"
IMAGES = {"a": [1, 3, 20, 30], "b": [1, 1, 8, 8]}


def options_of(line):
    return models.options_of(flags.parse(shlex.split(line)).values)


def with_aipp(*blocks, line="", layout=""):
    def check(options):
        names = dict.fromkeys([*(entry["name"] for entry in options.get("inputs", ())), *IMAGES])
        ports = [{"name": name, "shape": IMAGES[name], "dtype": "float32"} for name in names]
        return Check(format="onnx", converts={}, nodes=[], problems={}, node_types={}, inputs=ports, outputs=[])

    Path("aipp.cfg").write_text("".join(f"aipp_op {{ {block} }}\n" for block in blocks))
    return models.with_aipp(options_of(line), aipp.read_aipp(Path("aipp.cfg")), layout, check)["inputs"]


def test_flags_become_options():
    line = """--target aarch64 --framework 3 -input_shape="a:0:1, 3;b:;" --out_nodes 'n:0;m/o:1' --target=mini
    --output_type=m/o:1:FP16 --log=error --precision_mode=force_fp32 --dynamic_batch_size= --encrypt_mode -1"""
    assert options_of(line) == {
        "format": "tensorflow",
        "inputs": [{"name": "a:0", "shape": [1, 3]}, {"name": "b", "shape": []}],
        "outputs": ["n:0", "m/o:1"],
        "output_dtype": {"m/o:1": "float16"},
        "target": "aarch64",
    }
    assert options_of("--output_type UINT8") == {"output_dtype": "uint8"}


def test_files_go_by_their_flags_and_plugins_by_their_mappings():
    for name, text in {"net.txt": "", "w.bin": "", "te.py": "import te", "own.py": '@maps("caffe", "A")'}.items():
        Path(name).write_text(text)
    given = {"model": "net.txt", "weight": "w.bin", "framework": "0", "plugin_path": "."}
    assert list(models.files_of(given)) == ["net.txt.prototxt", "w.bin.caffemodel"]
    assert list(models.mappings_of(given)) == ["own.py"]
    Path("saved.zip").touch()
    assert list(models.files_of({"model": "saved.zip", "framework": "3"})) == ["saved.zip"]


@pytest.mark.parametrize(
    "flag",
    [
        "--dynamic_batch_size=1,2",
        "--precision_mode=force_fp16",
        "--is_input_adjust_hw_layout=true",
        "--op_name_map=map.txt",
        "--never_heard_of=1",
        "--framework=1",
        "--mode=1",
        "--input_shape=x:-1,3",
        "--input_shape=x:1~-1,3",
        "--input_shape_range=x:[-1,3]",
        "--dynamic_image_size=4,4;8",
        "--input_shape=1,3",
        "--input_format=NC1HWC0",
        "--output_type=BF16",
        "--output_type=x:0:FP16",
        "--weight=gone",
        "--plugin_path=gone",
        "--out_nodes",
    ],
)
def test_a_flag_is_refused_by_name(flag):
    Path("net.onnx").touch()
    assert f"error: {flag.partition('=')[0]}: " in command(f"omg --model net.onnx --output out {flag}", 2).stderr


def test_aipp_as_people_write_it():
    text = """\ufeff# 图像\r\naipp_op:{\r\n aipp_mode : static # } \r\n input_format:RGB888_U8, rbuv_swap_switch : True
    csc_switch: false matrix_r0c0: 256 crop: false crop_size_w: 9 mean_chn_0: 100 min_chn_0: 3.5 mean_chn_3: 9
    var_reci_chn_1: .25f var_reci_chn_2: 5e-1 var_reci_chn_3: 0 }"""
    Path("aipp.cfg").write_text(text)
    (block,) = aipp.read_aipp(Path("aipp.cfg"))
    want = {"dtype": "uint8", "layout": "NHWC", "reverse_channels": True, "mean": [103.5, 0, 0], "std": [1, 4, 2]}
    assert block.preprocess("a", IMAGES["a"], "NCHW") == want


def test_each_block_finds_its_input():
    whole = f"{RGB} crop: true crop_size_w: 30 crop_size_h: 20 src_image_size_w: 30 src_image_size_h: 20 mean_chn_1: 2"
    grey = "input_format: YUV400_U8 mean_chn_0: 1 "
    found = with_aipp(grey + "related_input_rank: 1", whole)
    assert [(each["name"], each["preprocess"]["mean"]) for each in found] == [("a", [0, 2, 0]), ("b", [1])]
    found = with_aipp(grey + 'related_input_name: "b"', line="--input_shape=b:1,1,8,8")
    assert [(each["name"], "preprocess" in each) for each in found] == [("b", True), ("a", False)]
    with pytest.raises(InputError, match="related_input_rank: is ambiguous"):
        with_aipp(grey, line="--input_shape=b:1,1,8,8")
    with pytest.raises(InputError, match="two blocks"):
        with_aipp(RGB, RGB)
    with pytest.raises(InputError, match="as NHWC does not take"):
        with_aipp(RGB, layout="NHWC")


@pytest.mark.parametrize(
    ("block", "named"),
    [
        ("aipp_mode: dynamic max_src_image_size: 9", "aipp_mode: dynamic"),
        ("input_format: XRGB8888_U8", "input_format: XRGB8888_U8"),
        ("input_format: YUV400_U8", "input_format: has 1 channels"),
        ("aipp_mode: static", "input_format: is missing"),
        (f"{RGB} csc_switch: true matrix_r0c1: 0.5", "matrix_r0c1"),
        (f"{RGB} ax_swap_switch: true", "ax_swap_switch"),
        (f"{RGB} crop: true load_start_pos_h: 2", "crop: "),
        (f"{RGB} crop: true src_image_size_w: 64 crop_size_w: 31", "crop_size_w: "),
        (f"{RGB} resize: true resize_output_h: 64", "resize_output_h: "),
        (f"{RGB} padding: true left_padding_size: 30", "padding: "),
        (f"{RGB} src_image_size_w: 20", "src_image_size_w"),
        (f"{RGB} input_edge_idx: 0", "input_edge_idx"),
        (f"{RGB} related_input_rank: 2", "related_input_rank"),
        (f"{RGB} var_reci_chn_2: 0", "var_reci_chn_2"),
        (f"{RGB} mean_chn_0: 010", "mean_chn_0"),
        (f"{RGB} mean_chn_0: 1 mean_chn_0: 2", "mean_chn_0: is given twice"),
        (f"{RGB} rbuv_swap_switch: yes", "rbuv_swap_switch"),
        (f"{RGB}\nvar_reci_chn_0: 0,017", '"017" at line 2'),
        (f"{RGB} var_reci_chn_0: 1/255", '"/" at line 1'),
    ],
)
def test_an_aipp_field_is_refused_by_name(block, named):
    with pytest.raises(InputError, match=named):
        with_aipp(block)


@pytest.mark.parametrize(
    ("line", "shapes", "dims"),
    [
        (
            "--input_shape='a:-1,3;b:-1;c:2' --dynamic_batch_size=2,4,8",
            [["batch", 3], ["batch"], [2]],
            {"batch": {"min": 2, "max": 8, "step": 2, "typical": 4}},
        ),
        (
            "--input_shape=a:1,-1,-1,3 --dynamic_image_size='416,320;832,640'",
            [[1, "height", "width", 3]],
            {
                "height": {"min": 416, "max": 832, "step": 416, "typical": 416},
                "width": {"min": 320, "max": 640, "step": 320, "typical": 320},
            },
        ),
        (
            "--input_shape='a:-1,-1;b:1,-1' --dynamic_dims='1,20,20;3,50,50'",
            [["a_0", "a_1"], [1, "a_1"]],
            {
                "a_0": {"min": 1, "max": 3, "step": 1, "typical": 1},
                "a_1": {"min": 20, "max": 50, "step": 10, "typical": 20},
            },
        ),
        ("--input_shape_range='a:0:[1 ~ 8, 3];b:[2]'", [["a:0_0", 3], [2]], {"a:0_0": {"min": 1, "max": 8}}),
        ("--input_shape=a:1,4~9", [[1, "a_1"]], {"a_1": {"min": 4, "max": 9}}),
    ],
)
def test_gears_and_ranges_become_dims(line, shapes, dims):
    options = options_of(line)
    assert ([entry["shape"] for entry in options["inputs"]], options["dims"]) == (shapes, dims)


def test_equal_ranges_are_one_dimension_only_where_the_model_names_them_alike():
    axes = {"ids": ["tokens"], "mask": ["tokens"], "other": ["frames"]}
    ports = [{"name": name, "shape": [None], "axes": names, "dtype": "int64"} for name, names in axes.items()]
    found = Check(format="onnx", converts={}, nodes=[], problems={}, node_types={}, inputs=ports, outputs=[])
    options = with_the_models_names(options_of("--input_shape='ids:1~9;mask:1~9;other:1~9'"), found)
    assert [entry["shape"] for entry in options["inputs"]] == [["ids_0"], ["ids_0"], ["other_0"]]
    assert list(options["dims"]) == ["ids_0", "other_0"]
