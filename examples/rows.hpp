// The inputs of an imported model, from .npy files.
#pragma once

#include <sstream>

#include <troupe/troupe.hpp>

namespace example {

/// `paths` has commas between them. The arrays are mapped, and must all have the same rows.
inline troupe::HostArrays map_rows(const std::string& paths) {
  troupe::HostArrays all;
  std::istringstream list(paths);
  for (std::string path; std::getline(list, path, ',');) {
    const troupe::Shape shape = all.emplace_back(troupe::map_npy(path)).shape();
    if (shape.rank() == 0 || shape[0] == 0 || shape[0] != all[0].shape()[0])
      throw std::runtime_error(path + ": each file needs one row for each sample");
  }
  return all;
}

}  // namespace example
