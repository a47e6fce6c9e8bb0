// The base of streams, events, graphs and communicators.
#pragma once

#include "core/view.hpp"

namespace troupe::detail {

/// Something that one worker made, and that only it may change or destroy.
class Resource {
 public:
  explicit Resource(Owner owner) : owner_(owner) {}
  Resource(const Resource&) = delete;
  Resource& operator=(const Resource&) = delete;
  virtual ~Resource() = default;

  Owner owner() const { return owner_; }

 private:
  Owner owner_;
};

}  // namespace troupe::detail
