// Where some of a model's parameters and buffers lie in flat tensors.
#pragma once

#include "train/settings.hpp"

namespace troupe::detail {

/// The parameters' tensor starts with a header, in which a gradient has the sum of the losses and
/// the number of items. The trained parameters follow in their order, and then the frozen ones. The
/// buffers of each type have a tensor of their own.
struct FlatLayout {
  /// Everything starts on a multiple of this many elements. cuBLASLt's fastest kernels want 256
  /// bytes.
  static constexpr std::int64_t chunk = 128;

  struct Entry {
    /// In a flat tensor.
    Tensor view(const Tensor& flat) const;

    std::string name;
    Shape shape;
    DType type;
    Treatment treatment{};
    std::int64_t offset = 0;
  };

  FlatLayout(Settings settings, const std::vector<Parameter>& parameters,
             const std::vector<Parameter>& buffers);

  /// The trained parameters, as rows of one chunk each.
  Tensor trained(const Tensor& flat) const;
  /// Among `parameters`, or `buffers`. Empty if there is none of that name.
  std::optional<std::size_t> find_parameter(std::string_view name) const;
  std::optional<std::size_t> find_buffer(std::string_view name) const;

  Settings settings;
  /// As they were listed.
  std::vector<Entry> parameters, buffers;
  std::int64_t trained_end = chunk;
  std::int64_t size = 0;
  std::map<DType, std::int64_t> buffer_sizes;

 private:
  using Numbers = std::map<std::string, std::size_t, std::less<>>;
  Numbers parameter_numbers_, buffer_numbers_;
};

}  // namespace troupe::detail
