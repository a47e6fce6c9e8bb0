# Installing, configuring and testing, for ./run and .ci/run. They set $root first.
# shellcheck shell=bash disable=SC2034,SC2154

build_packages=(g++ cmake ninja-build ccache libcaf-dev libconcurrentqueue-dev libopenblas-dev
  libfmt-dev libcli11-dev zlib1g-dev libopenmpi-dev openmpi-bin nlohmann-json3-dev libdlpack-dev
  libxxhash-dev libzip-dev python3-venv dataset-fashion-mnist fortunes)
test_packages=(libgtest-dev libgmock-dev git dpkg-dev file)
lint_packages=(clang-format-19 clang-tidy-22 jq shellcheck)

install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "This system has no apt. Make sure that it has its equivalents of: $*"
    return
  fi
  local package missing=() as_root=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  echo "Installing missing packages: ${missing[*]}"
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "That needs root, and there is no sudo. As root, run: apt-get install ${missing[*]}" >&2
      return 1
    fi
    as_root=(sudo)
  fi
  # One broken source need not stop the others from serving these packages.
  "${as_root[@]}" apt-get update -qq || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Into build/python-tools.
install_python_packages() {
  [[ -x $root/build/python-tools/bin/pip ]] || /usr/bin/python3 -m venv "$root/build/python-tools"
  "$root/build/python-tools/bin/pip" install --quiet --disable-pip-version-check "$@"
}

# configure_with_python [cmake flags]: build/, with the Python module.
configure_with_python() {
  install_packages python3-dev
  install_python_packages 'nanobind>=3.1,<4' numpy ml_dtypes
  configure "$root/build" -DTROUPE_PYTHON=ON -DPython_EXECUTABLE="$root/build/python-tools/bin/python" "$@"
}

# install_from_nvidia FOLDER: NVIDIA's wheels, for whatever CMake has looked for there and not found.
install_from_nvidia() {
  local cache=$1/CMakeCache.txt wheels=() nvcc
  if grep -q '^CUDNN_FRONTEND_DIR:.*NOTFOUND' "$cache"; then wheels+=(nvidia-cudnn-frontend==1.18.0); fi
  if grep -q '^CUTLASS_INCLUDE_DIR:.*NOTFOUND' "$cache"; then wheels+=(nvidia-cutlass==4.2.0.0); fi
  if grep -Eq '^CUDNN_(INCLUDE_DIR|LIBRARY):.*NOTFOUND' "$cache"; then
    nvcc=$(sed -n 's/^CUDAToolkit_NVCC_EXECUTABLE:.*=//p' "$cache")
    wheels+=("nvidia-cudnn-cu$("$nvcc" --version | grep -oP 'release \K[0-9]+')==9.19.0.56")
  fi
  ((${#wheels[@]} > 0)) || return 1
  echo "Installing into $1/cudnn: ${wheels[*]}"
  install_python_packages --no-deps --only-binary :all: --upgrade --target "$1/cudnn" "${wheels[@]}"
}

# configure FOLDER [cmake flags]. TROUPE_CMAKE_FLAGS adds the user's own.
configure() {
  local folder=$1 flags=() users_flags log status=0
  read -ra users_flags <<<"${TROUPE_CMAKE_FLAGS:-}"
  if [[ ! -f $folder/CMakeCache.txt ]]; then
    if command -v ninja >/dev/null; then flags+=(-G Ninja); fi
    if command -v ccache >/dev/null; then
      flags+=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_CUDA_COMPILER_LAUNCHER=ccache)
    fi
  fi
  export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
  local command=(cmake -S "$root" -B "$folder" --no-warn-unused-cli "${flags[@]}" "${@:2}" "${users_flags[@]}")
  log=$("${command[@]}" 2>&1) || status=$?
  if [[ -f $folder/CMakeCache.txt ]] && install_from_nvidia "$folder"; then
    status=0
    log=$("${command[@]}" 2>&1) || status=$?
  fi
  if ((status != 0)); then
    echo "$log" >&2
    return 1
  fi
  sed -n 's/^-- troupe: b/B/p' <<<"$log"
}

# run_tests FOLDER [ctest flags]. Verbose, so that each skip shows its reason.
run_tests() {
  ctest --test-dir "$1" --verbose --no-tests=error --parallel "$(nproc)" "${@:2}"
}
