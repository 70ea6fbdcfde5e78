from tpugraphs.tuning.tpu.cycles import estimated_cycles

HLO = """HloModule m, entry_computation_layout={(f32[8]{0})->f32[8]{0}}

%fused (p: f32[8]) -> f32[8] {
  ROOT %n = f32[8]{0} negate(%p), backend_config={"estimated_cycles":"1000"}
}

%body.1 (p: f32[8]) -> f32[8] {
  ROOT %f = f32[8]{0} fusion(%p), calls=%fused, backend_config={"estimated_cycles":"7"}
}

%five (i: s32[]) -> pred[] {
  %constant.3 = s32[]{:T(256)} constant(5)
  ROOT %c = pred[]{:T(1024)} compare(%i, %constant.3), direction=LT
}

%unknown (i: s32[]) -> pred[] {
  %constant.3 = s32[]{:T(256)} constant(5)
  ROOT %c = pred[]{:T(1024)} compare(%i, %other), direction=LT
}

%unused (p: f32[8]) -> f32[8] {
  ROOT %c = f32[8]{0} copy(%p), backend_config={"estimated_cycles":"1000"}
}

ENTRY %main (x: f32[8]) -> f32[8] {
  %c = f32[8]{0} copy(%x), backend_config={"estimated_cycles":"100"}
  %v = f32[8]{0} while(%c), condition=%five, body=%body.1
  %w = f32[8]{0} while(%v), condition=%unknown, body=%body.1
  ROOT %i = f32[8]{0} conditional(%w), branch_computations={%body.1, %body.1}
}
"""


def test_an_instruction_counts_as_often_as_it_is_known_to_run():
    assert estimated_cycles(HLO) == 100 + 5 * 7 + 7 + 2 * 7
