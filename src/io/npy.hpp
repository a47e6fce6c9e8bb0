// Finding the array in an .npy file.
#pragma once

#include "io/stored.hpp"

namespace troupe::detail {

bool starts_as_npy(const InputFile& file);
/// Reads and checks the header.
StoredArray open_npy(const InputFile& file);

}  // namespace troupe::detail
