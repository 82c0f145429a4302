#!/bin/sh
# Runs the GPU's tests under compute-sanitizer's tools, and fails on any report or failed test.
# Run it in a built checkout: gpu.sh PYTHON [arguments for pytest]
#   SANITIZE_TOOLS    default: none memcheck racecheck initcheck. "none" is a plain run, which fills
#                     the kernel cache, and shows whether a test fails only under a tool.
#   SANITIZE_OPTIONS  more options for compute-sanitizer
#   SANITIZE_SHARDS   how many processes share the tests; default: one a core, and 4 for racecheck
#   SANITIZE_LOGS     default: build/sanitize
set -eu
FIRST_LAUNCHES=24 # of a repetitive or huge test, under racecheck: each takes it up to seconds
python=$1
shift
set -- "$python" -m pytest --backend cuda "$@"
cores=$(getconf _NPROCESSORS_ONLN) # nproc would answer with OMP_NUM_THREADS
logs=${SANITIZE_LOGS:-build/sanitize}
command -v compute-sanitizer > /dev/null || {
  echo "compute-sanitizer is not on the PATH; it comes with the CUDA toolkit" >&2
  exit 1
}
mkdir -p "$logs"
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
export OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 # the shards already fill the cores

# sanitize NUMBER COMMAND...
# Each shard has a sanitizer and ports of its own, since processes that share one wait for each other.
# Tests provoke driver errors and failing child processes on purpose, so those are no reports.
sanitize() {
  log=$logs/$tool.$group.$1.log port=$((49152 + 10 * $1))
  shift
  # shellcheck disable=SC2086
  UNDER_COMPUTE_SANITIZER=1 compute-sanitizer --tool "$tool" --log-file "$log" \
    --show-backtrace device --target-processes all --port "$port" --launch-timeout 600 \
    --check-exit-code no --require-cuda-init no $tool_options ${SANITIZE_OPTIONS:-} "$@"
}

fail() {
  echo "$tool: FAILED: $1" | tee -a "$logs/failures" >&2
}

check_planted() {
  group=planted name=$logs/$tool.planted.0
  sanitize 0 "$python" -m tests.sanitizers.planted "$tool" > "$name.out" 2>&1 || true
  grep -q "$1" "$name.log" || fail "it missed a planted fault; see $name.*"
}

# check_shard NUMBER COMMAND...
# The sanitizer's own status can be 0 although its target died, and 1 although all went well. So its
# log decides, with pytest's status. A shard that finds every test claimed never starts CUDA.
check_shard() {
  number=$1 name=$logs/$tool.$group.$1
  shift
  # shellcheck disable=SC2016
  sanitize "$number" sh -c '"$@" && : > "$0"' "$name.passed" "$@" -p tests.sanitizers.sharing \
    --claims="$logs/$tool.claims" --shard="$number/$shards" > "$name.out" 2>&1 || true
  test -e "$name.passed" || fail "the tests did not pass; see $name.out"
  if ! grep -q -e "SUMMARY: 0 " -e "before first instrumented API call" "$name.log" ||
    grep -q "SUMMARY: [1-9]" "$name.log"; then
    fail "$name.log is not clean"
  fi
  echo "$tool $group $number: $(tail -n 1 "$name.out") $(grep SUMMARY "$name.log")"
}

# count_tests COMMAND...
count_tests() {
  "$@" --collect-only --verbosity=-1 | grep -c ::
}

# check_shared COMMAND...
check_shared() {
  count=$(count_tests "$@") || return 0
  for number in $(seq $((count < shards ? count : shards))); do
    check_shard "$number" "$@" &
  done
  wait
}

# check_beginnings COMMAND...
# The limit on launches holds for a whole process, so each test gets a process of its own.
check_beginnings() {
  tool_options="$tool_options --launch-count $FIRST_LAUNCHES"
  count=$(count_tests "$@") || return 0
  for lane in $(seq "$shards"); do
    for number in $(seq $((shards + lane)) "$shards" $((shards + count))); do
      check_shard "$number" "$@" --only-one
    done &
  done
  wait
}

# check_group NAME MARKERS COMMAND...
check_group() (
  group=$1 markers=$2
  shift 2
  case $tool/$group in
    */alone) shards=1 ;;
    racecheck/huge | racecheck/threaded)
      # Without a limit, the tool can keep tens of GB for the launches that these tests enqueue.
      tool_options="$tool_options --force-synchronization-limit 2"
      ;;
  esac
  if [ "$tool/$group" = racecheck/threaded ]; then
    export SANITIZE_IN_TURNS=1 # see turns.py
  fi
  if [ "$tool" = racecheck ]; then
    check_shared "$@" -m "$markers and not (huge or repetitive)"
    check_beginnings "$@" -m "$markers and (huge or repetitive)"
  else
    check_shared "$@" -m "$markers"
  fi
)

rm -f "$logs/failures"
for tool in ${SANITIZE_TOOLS:-none memcheck racecheck initcheck}; do
  shards=${SANITIZE_SHARDS:-$cores}
  # Until a stream is synchronised, the tools keep memory for each of its launches.
  tool_options="--force-synchronization-limit 256"
  case $tool in
    none)
      "$@" -n "$shards" || fail "the tests did not pass"
      continue
      ;;
    memcheck)
      tool_options="$tool_options --report-api-errors no --padding 256"
      planted="Invalid __global__ write"
      ;;
    racecheck)
      # Only our kernels, and the tests' kernel around our device functions. initcheck, in
      # contrast, must see every library's writes.
      tool_options="--kernel-name kns=ngpnet --kernel-name kne=user"
      planted="Race reported"
      shards=${SANITIZE_SHARDS:-4} # the GPU bounds it, and each shard has threads of its own
      ;;
    initcheck) planted="Uninitialized __global__ memory read" ;;
    *)
      fail "no such tool"
      continue
      ;;
  esac

  rm -rf "$logs/$tool".*
  mkdir "$logs/$tool.claims"
  check_planted "$planted" &
  check_group ordinary "not (huge or threaded or alone)" "$@"
  wait
  for marker in threaded huge alone; do
    check_group "$marker" "$marker" "$@"
  done
  test -n "$(ls "$logs/$tool.claims")" || fail "no test ran"
done
test ! -e "$logs/failures"
