// The handle to an array that lives on one worker, or on a group of them.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <troupe/core/dtype.hpp>
#include <troupe/core/error.hpp>
#include <troupe/core/shape.hpp>
#include <troupe/future.hpp>
#include <troupe/host_array.hpp>

namespace troupe {

class Group;
class Worker;

namespace detail {
struct TensorState;
struct Handles;
}  // namespace detail

/// What `Tensor::clear_error` found.
struct ClearedError {
  /// The first failure, if there was any.
  std::optional<Error> error;
  /// Every failed op was skipped, so the tensor holds what it held before them.
  bool intact = true;
};

/// A cheap, thread-safe handle: copies and views share the data, and `const` protects only the
/// handle. It may be dropped on any thread at any time, even with work in flight. Once the runtime
/// is gone, only its description can be read.
class Tensor {
 public:
  /// An undefined tensor. Everything but `defined` throws.
  Tensor() = default;
  bool defined() const { return state_ != nullptr; }

  const Shape& shape() const;
  int rank() const { return shape().rank(); }
  /// The number of elements.
  std::int64_t count() const { return shape().count(); }
  /// A negative axis counts from the end, here and in every op.
  std::int64_t size(int axis) const;
  /// In elements.
  std::int64_t stride(int axis) const;
  /// Of the first element in its storage, in elements.
  std::int64_t offset() const;
  DType dtype() const;
  Worker worker() const;
  /// Row-major with no gaps.
  bool is_contiguous() const;
  /// In pinned host memory, rather than on the device.
  bool is_pinned() const;
  /// Ops refuse to write it, as they do a trainer's weights.
  bool is_read_only() const;
  /// A view that they refuse to write.
  Tensor as_read_only() const;

  // A tensor on a group has no one worker, strides or offset: those of its parts count. See
  // <troupe/distributed.hpp>.

  bool is_on_group() const;
  /// For a plain tensor, a group of its one worker.
  Group group() const;
  /// Empty if it is replicated, or plain.
  std::optional<int> split_axis() const;
  /// A view of what each of this process's workers holds, by rising rank. Those of a replicated
  /// tensor are read-only, so that they stay alike. A plain tensor is its own one part.
  std::vector<Tensor> parts() const;

  /// A new copy of all of it on `worker`, even if that is this tensor's own.
  Tensor to(const Worker& worker) const;

  /// The elements in row-major order, as they are at this point in the order of calls. T must be
  /// the tensor's type; a bool tensor comes as `std::uint8_t`. One that is being differentiated
  /// needs a `stop_gradient` first, since no gradient can come back from the host.
  template <Element T>
    requires(!std::is_same_v<T, bool>)
  Future<std::vector<T>> download() const {
    check_download("download", dtype_of<T>, count());
    auto values = std::make_shared<std::vector<T>>();
    make_room_on_host([&] { values->resize(static_cast<std::size_t>(count())); });
    return detail::make_future(send_download(values->data(), values), values);
  }
  /// The same, into the caller's buffer. Leave that alone until the future is ready.
  template <Element T>
  Future<void> download(std::span<T> destination) const {
    check_download("download", dtype_of<T>, std::ssize(destination));
    return detail::make_future(send_download(destination.data(), nullptr));
  }
  /// The same, with the shape and whatever the type.
  Future<HostArray> download() const;

  /// The value of a tensor, or a view, that has one element.
  template <Element T>
  Future<T> item() const {
    const Tensor constant = as_constant();
    constant.check_download("item", dtype_of<T>, 1);
    auto value = std::make_shared<T>();
    return detail::make_future(constant.send_download(value.get(), value), value);
  }

  /// The memory of a contiguous pinned tensor, once the work sent so far is done with it. Read and
  /// write it until the next op on the tensor is sent, while the tensor and its runtime live.
  template <Element T>
  Future<std::span<T>> host_data() const {
    auto data = std::make_shared<std::span<T>>();
    const auto size = static_cast<std::size_t>(count());
    const auto point = [data, size](void* first) { *data = {static_cast<T*>(first), size}; };
    return detail::make_future(send_host_access(dtype_of<T>, point), data);
  }

  /// The same as bytes, whatever the type.
  Future<std::span<std::byte>> host_bytes() const;

  /// Removes the marks that failures have left on these elements, so that ops use them again. A
  /// view with gaps cannot remove part of a larger mark: call it on the whole tensor.
  Future<ClearedError> clear_error() const;

 private:
  friend struct detail::Handles;
  explicit Tensor(std::shared_ptr<const detail::TensorState> state) : state_(std::move(state)) {}

  Tensor as_constant() const;
  void check_download(const char* name, DType type, std::int64_t count) const;
  void make_room_on_host(const std::function<void()>& allocate) const;
  std::shared_ptr<detail::Signal> send_download(void* to, std::shared_ptr<void> owner) const;
  std::shared_ptr<detail::Signal> send_host_access(DType type,
                                                   std::function<void(void*)> use) const;

  std::shared_ptr<const detail::TensorState> state_;
};

/// The type, shape, worker and values, with the middle of a large tensor left out. It blocks for
/// the values, and shows the failure in their place if there is one.
std::string to_string(const Tensor& tensor);
std::ostream& operator<<(std::ostream& stream, const Tensor& tensor);

using Tensors = std::vector<Tensor>;

/// Gives the tensors back once the work so far that writes them has finished, or throws its first
/// failure. There must be at least one.
Future<Tensors> when_ready(Tensors tensors);

/// Where an op puts its result. By default, in a new tensor.
class Into {
 public:
  Into() = default;
  const Tensor& tensor() const { return tensor_; }

 private:
  friend Into into(Tensor tensor);
  Tensor tensor_;
};

/// As an op's last argument, makes it write into `tensor` and return that: `add(a, b, into(c))`.
/// The tensor may have any strides, and may overlap the inputs: the result is always as if they had
/// been read first.
Into into(Tensor tensor);

}  // namespace troupe
