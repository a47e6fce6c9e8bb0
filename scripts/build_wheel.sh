#!/usr/bin/env bash
# Builds a wheel that needs no compiler and no system package, and prints its path. It is for the
# Python, and the GPUs, that build/ is configured for.
set -euo pipefail
root=$(dirname "$(dirname "$(readlink -f "$0")")")
source "$root/scripts/common.sh"
stage=$root/build/wheel package=$root/build/wheel/python/troupe
export PATH=$root/build/python-tools/bin:$PATH
exec 3>&1 1>&2

install_packages "${build_packages[@]}"
# shellcheck disable=SC2119
configure_with_python
install_python_packages auditwheel patchelf
cmake --build "$root/build" --target troupe_for_wheel python_stubs
rm -rf "$stage"
mkdir -p "$package"
cp "$root"/{pyproject.toml,README.md,CMakeLists.txt} "$stage"
cp "$root"/build/python/troupe/{*.py,*.pyi,*.so,py.typed} "$package"
library=$(patchelf --print-soname "$root/build/src/for_wheel/libtroupe.so")
cp "$root/build/src/for_wheel/libtroupe.so" "$package/$library"
strip "$package"/*.so*

# NVIDIA's libraries come from its own wheels, which put them in these folders.
cuda=$(patchelf --print-needed "$package/$library" | sed -n 's/^libcudart.so.//p')
wheels=() folders=(cudnn nccl)
if [[ $cuda == 12 ]]; then
  wheels=(nvidia-{cublas,cuda-runtime,cuda-nvrtc}-cu12'>=12.8') folders+=(cublas cuda_runtime cuda_nvrtc)
elif [[ $cuda ]]; then
  wheels=(nvidia-{cublas,cuda-runtime,cuda-nvrtc}"==$cuda.*") folders+=("cu$cuda")
fi
[[ -z $cuda ]] || wheels+=("nvidia-cudnn-cu$cuda>=9.19,<10" "nvidia-nccl-cu$cuda>=2.28.7")
for wheel in "${wheels[@]}"; do sed -i "s/^dependencies = \[/&\"$wheel\", /" "$stage/pyproject.toml"; done
# shellcheck disable=SC2016
patchelf --force-rpath --set-rpath '$ORIGIN'"$(printf ':$ORIGIN/../nvidia/%s/lib' "${folders[@]}")" "$package"/*.so*

pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir "$stage/bare" \
  --config-settings wheel.cmake=false --config-settings wheel.platlib=true "$stage"
auditwheel repair --wheel-dir "$stage" --exclude 'libcu[bd]*' --exclude 'libnvrtc*' --exclude 'libnccl*' "$stage"/bare/*.whl
echo "$stage"/*.whl >&3
