#!/bin/sh
# Runs GPU tests under compute-sanitizer, and fails on any report or failed test.
# Run it in a built checkout: gpu.sh PYTHON [arguments for pytest]
#   SANITIZE_TOOLS   any of memcheck, racecheck and initcheck; by default the first two
set -eu
python=$1
shift
logs=build/sanitize

# A few launches of each family of kernels. All the tests would take hours.
[ $# -gt 0 ] || set -- \
  'tests/field/test_first_order.py::test_core_cases[cuda-small-volume_field]' \
  'tests/field/test_first_order.py::test_grids[cuda-large-sums_side_by_side]' \
  'tests/field/test_first_order.py::test_core_cases[cuda-large-image_field]' \
  'tests/field/test_first_order.py::test_networks[cuda-small-256_side_by_side]' \
  'tests/field/test_second_order.py::test_all_results_of_both_tangents[cuda-small-large_grid]' \
  'tests/field/test_second_order.py::test_all_results_of_both_tangents[cuda-small-float32_ragged]' \
  'tests/field/test_vocabulary.py::test_a_wide_networks_backward_starts_from_saved[cuda-small-odd_wide_rows]' \
  'tests/field/test_streamed_weights.py::test_teams_without_rows_keep_step_and_write_nothing[cuda-ragged_skip-70]' \
  'tests/field/test_descents.py::test_teams_without_rows_keep_step_and_write_nothing[cuda-ragged-70]' \
  'tests/field/test_graphs.py::test_second_order[cuda-mixed]' \
  'tests/field/test_many_fields.py::test_a_crowd_with_its_limits_saved_and_workspace[cuda-tiny]' \
  'tests/field/test_third_order.py::test_subsets[cuda-fine-dparams]' \
  'tests/training/test_curvature.py::test_hessian[cuda-shallow]' \
  'tests/training/test_curvature.py::test_all_terms[cuda-tanh]' \
  'tests/field/test_scenes.py::test_planes[cuda-small-product]' \
  'tests/training/test_input_gradients.py::test_jacobian_terms_and_gradient[cuda-surface]' \
  'tests/training/test_draw.py::test_a_drawn_batch_equals_the_same_rows_given_directly[cuda-True-100-1]' \
  'tests/checkpoints/test_checkpoints.py::test_version_1_files_stay_readable[cuda]' \
  'tests/operators/test_feconv.py::test_the_adjoint_is_exact_for_arbitrary_tables[cuda-random]' \
  'tests/extensions/test_device_functions.py::test_all_three_match_the_reference[cuda-sdf]'

fail() {
  echo "$1" >&2
  exit 1
}

# sanitize LOG COMMAND...
# The sanitizer's own status can be 0 although its target died, and 1 although all went well.
sanitize() {
  log=$1
  shift
  # shellcheck disable=SC2086
  UNDER_COMPUTE_SANITIZER=1 compute-sanitizer --tool "$tool" --log-file "$log" \
    --show-backtrace device --target-processes all --launch-timeout 600 \
    --check-exit-code no --require-cuda-init no $options "$@" || true
}

command -v compute-sanitizer > /dev/null || fail "compute-sanitizer, of the CUDA toolkit, is not on the PATH"
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
rm -rf $logs
mkdir -p $logs

for tool in ${SANITIZE_TOOLS:-memcheck racecheck}; do
  # A tool keeps host memory for each launch until its stream is synchronised, hence the limits.
  case $tool in
    memcheck) # some tests provoke errors of the driver
      options="--force-synchronization-limit 256 --report-api-errors no --padding 256"
      report="Invalid __global__ write"
      ;;
    racecheck) # only our kernels, and the tests' kernel around our device functions
      options="--force-synchronization-limit 2 --kernel-name kns=ngpnet --kernel-name kne=user"
      report="Race reported"
      ;;
    initcheck)
      options="--force-synchronization-limit 256"
      report="Uninitialized __global__ memory read"
      ;;
    *) fail "SANITIZE_TOOLS names $tool, but may name only memcheck, racecheck and initcheck" ;;
  esac
  name=$logs/$tool

  sanitize "$name.planted.log" "$python" -m tests.sanitizers.planted cuda > "$name.planted.out" 2>&1
  grep -q "$report" "$name.planted.log" || fail "$tool missed the planted fault: see $name.planted.*"

  # shellcheck disable=SC2016
  sanitize "$name.log" sh -c '"$@" && : > "$0"' "$name.passed" "$python" -m pytest --backend cuda "$@"
  test -e "$name.passed" || fail "the tests did not pass under $tool: see also $name.log"
  if ! grep "SUMMARY: 0 " "$name.log" || grep "SUMMARY: [1-9]" "$name.log"; then
    fail "$name.log is not clean"
  fi
done
