"""The counting in benchmarks/hlo.py, on a program whose costs can be worked out by hand."""

import pytest

TEXT = """
%add (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  %b = f32[] parameter(1)
  ROOT %sum = f32[] add(%a, %b)
}

%add_to_layer (stack: f32[4,8,16], x: bf16[32,8], y: bf16[32,16], at: s32[]) -> f32[4,8,16] {
  %stack = f32[4,8,16]{2,1,0} parameter(0)
  %x = bf16[32,8]{1,0} parameter(1)
  %y = bf16[32,16]{1,0} parameter(2)
  %at = s32[] parameter(3)
  %old = f32[1,8,16]{2,1,0} dynamic-slice(%stack, %at, %at, %at), dynamic_slice_sizes={1,8,16}
  %product = f32[8,16]{1,0} dot(%x, %y), lhs_contracting_dims={0}, rhs_contracting_dims={0}
  %layer = f32[1,8,16]{2,1,0} bitcast(%product)
  %new = f32[1,8,16]{2,1,0} add(%old, %layer)
  ROOT %updated = f32[4,8,16]{2,1,0} dynamic-update-slice(%stack, %new, %at, %at, %at)
}

%body (carry: (f32[4,8,16], bf16[32,8], bf16[32,16], s32[])) -> (f32[4,8,16]) {
  %carry = (f32[4,8,16], bf16[32,8], bf16[32,16], s32[]) parameter(0)
  %sums = f32[4,8,16]{2,1,0} get-tuple-element(%carry), index=0
  %left = bf16[32,8]{1,0} get-tuple-element(%carry), index=1
  %right = bf16[32,16]{1,0} get-tuple-element(%carry), index=2
  %number = s32[] get-tuple-element(%carry), index=3
  %added = f32[4,8,16]{2,1,0} fusion(%sums, %left, %right, %number), calls=%add_to_layer
  ROOT %next = (f32[4,8,16]) tuple(%added)
}

ENTRY %main (table: bf16[1000,8], ids: s32[32], state: (s32[])) -> bf16[64,8] {
  %table = bf16[1000,8]{1,0} parameter(0)
  %ids = s32[32]{0} parameter(1)
  %state = (s32[]) parameter(2)
  %rows = bf16[32,8]{1,0} gather(%table, %ids), slice_sizes={1,8}
  %known = (s32[]) while(%state), body=%body, backend_config={"known_trip_count":{"n":"4"}}
  %unknown = (s32[]) while(%state), body=%body
  %start = (bf16[32,8]{1,0}, bf16[64,8]{1,0}) all-gather-start(%rows), dimensions={0}
  ROOT %done = bf16[64,8]{1,0} all-gather-done(%start)
}
"""


def test_loops_count_by_their_trips_and_slices_by_what_they_touch(benchmarks):
    hlo = benchmarks("hlo")
    found = hlo.launches(hlo.parse(TEXT), trips=lambda loop: 7, branch=max)
    (gather, fusion, _, collective), times = zip(*found, strict=True)
    assert times == (1, 4, 7, 1)
    assert hlo.bytes_moved(gather) == 2 * (2 * 32 * 8) + 4 * 32
    assert hlo.matmul_flops(fusion) == 2 * 32 * 8 * 16
    assert hlo.bytes_moved(fusion) == pytest.approx(2 * (4 * 8 * 16) + 2 * 32 * (8 + 16) + 4)
    assert collective.collective == "all-gather"
    assert list(map(str, hlo.results_of(collective))) == ["bf16[64,8]"]
