// DLPack, on top of `wrap`, `lend` and `reclaim`.
#include <dlpack/dlpack.h>
#include <fmt/core.h>

#include <troupe/interop.hpp>
#include <troupe/ops/views.hpp>

namespace troupe {

namespace {

// Older headers have no names for these.
constexpr std::uint8_t dlpack_bool = 6, dlpack_e4m3 = 10, dlpack_e5m2 = 12;

DLDataType dlpack_type(DType type) {
  if (is_float8(type)) return {type == DType::e4m3 ? dlpack_e4m3 : dlpack_e5m2, 8, 1};
  const std::uint8_t code = type == DType::boolean
                                ? dlpack_bool
                                : static_cast<std::uint8_t>(type == DType::u8     ? kDLUInt
                                                            : type == DType::bf16 ? kDLBfloat
                                                            : is_floating(type)   ? kDLFloat
                                                                                  : kDLInt);
  return {code, static_cast<std::uint8_t>(8 * size_of(type)), 1};
}

template <class... Arguments>
[[noreturn]] void reject_dlpack(fmt::format_string<Arguments...> why, Arguments&&... arguments) {
  throw Error(ErrorCode::invalid_argument,
              "from_dlpack: " + fmt::format(why, std::forward<Arguments>(arguments)...));
}

DType type_of_dlpack(DLDataType given) {
  for (int number = 0; number <= static_cast<int>(detail::last_type); ++number) {
    const DLDataType known = dlpack_type(static_cast<DType>(number));
    if (known.code == given.code && known.bits == given.bits && given.lanes == 1)
      return static_cast<DType>(number);
  }
  reject_dlpack("troupe has no type with code {}, {} bits and {} lanes", given.code, given.bits,
                given.lanes);
}

struct Exported {
  Tensor tensor;
  void* stream;
  std::vector<std::int64_t> sizes{}, strides{};
  DLManagedTensor managed{};  // NOLINT(*-invalid-enum-default-initialization): filled in later.
};

void delete_exported(DLManagedTensor* managed) {
  const std::unique_ptr<Exported> exported(static_cast<Exported*>(managed->manager_ctx));
  try {
    reclaim(exported->tensor, exported->stream);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the runtime is gone, and the memory with it.
  }
}

}  // namespace

DLManagedTensor* to_dlpack(const Tensor& tensor, void* stream) {
  auto exported = std::make_unique<Exported>(Exported{tensor, stream});
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    exported->sizes.push_back(tensor.size(axis));
    exported->strides.push_back(tensor.stride(axis));
  }
  const Worker worker = tensor.worker();
  const DLDevice device = worker.backend() == Backend::host ? DLDevice{kDLCPU, 0}
                          : tensor.is_pinned()              ? DLDevice{kDLCUDAHost, 0}
                                                            : DLDevice{kDLCUDA, worker.gpu()};
  exported->managed = {{lend(tensor, stream), device, tensor.rank(), dlpack_type(tensor.dtype()),
                        exported->sizes.data(), exported->strides.data(), 0},
                       exported.get(),
                       delete_exported};
  // A consumer of host memory has no stream to wait on.
  if (device.device_type == kDLCUDAHost) storage_view(tensor).host_bytes().get();
  return &exported.release()->managed;
}

Tensor from_dlpack(const Worker& worker, DLManagedTensor* managed, void* stream, bool read_only) {
  if (managed == nullptr) reject_dlpack("the tensor is null");
  const DLTensor& given = managed->dl_tensor;
  const bool on_host =
      given.device.device_type == kDLCPU || given.device.device_type == kDLCUDAHost;
  if (worker.backend() == Backend::host && !on_host)
    reject_dlpack("the tensor is on a device, but the worker is the host's");
  if (given.ndim < 0 || given.ndim > Shape::max_rank)
    reject_dlpack("it has {} axes; use at most {}", given.ndim, Shape::max_rank);
  WrapOptions options{.deleter =
                          [managed] {
                            if (managed->deleter != nullptr) managed->deleter(managed);
                          },
                      .pinned = on_host && worker.backend() == Backend::cuda,
                      .stream = stream,
                      .read_only = read_only};
  if (given.strides != nullptr) options.strides.assign(given.strides, given.strides + given.ndim);
  return wrap(worker, static_cast<std::byte*>(given.data) + given.byte_offset,
              Shape(std::span<const std::int64_t>(given.shape, given.ndim)),
              type_of_dlpack(given.dtype), std::move(options));
}

}  // namespace troupe
