from workbench.views.pages.listings import listing, node_marks

INDUCTOR = """\
k = async_compile.cpp_pybinding(['float*'], r'''
for (long x = 0; x < 8; x++) {}  // 😀 it's C++
''')
def call(args):
    # FX nodes: gelu, add
    k(buf0)
    s = '😀' + 1
"""


def coloured(page, number):
    text, spans = page["lines"][number].encode("utf-16-le"), page["spans"][number]
    return {
        text[2 * a : 2 * b].decode("utf-16-le"): kind for a, b, kind in zip(*[iter(spans)] * 3, strict=True)
    }


def test_a_kernel_is_coloured_as_its_own_language_and_offsets_count_utf16_units():
    page = listing(INDUCTOR)
    assert "\n".join(page["lines"]) == INDUCTOR
    assert (
        coloured(page, 1).items() >= {"long": "keyword", "8": "number", "// 😀 it's C++": "comment"}.items()
    )
    assert coloured(page, 3) == {"def": "keyword", "call": "name"}
    assert coloured(page, 6) == {"'😀'": "string", "1": "number"}


def test_lines_are_tied_to_the_positions_of_their_nodes():
    nodes = ["add", "gelu"]
    assert node_marks(INDUCTOR.split("\n"), nodes, is_fx=False) == {4: [1, 0], 5: [1, 0]}
    thunder = ["  # <eval_with_key>.5:6: \t    gelu = gelu(add);  add = None", "  t1 = ltorch.gelu(t0)", ""]
    assert node_marks(thunder, nodes, is_fx=False) == {0: [1], 1: [1]}
    fx = [
        "    def forward(self, x):",
        '        add: "f32[2]" = x + 1',
        "        gelu = f(add)",
        "        return gelu",
    ]
    assert node_marks(fx, nodes, is_fx=True) == {1: [0], 2: [1]}
