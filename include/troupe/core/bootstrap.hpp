// How the processes of one job reach each other.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

namespace troupe {

/// Your own channel between processes, in the place of MPI. It carries small control messages, and
/// on the host back end the collectives' data too. One thread at a time calls it. If a call throws,
/// the job's collectives fail with that message.
class Bootstrap {
 public:
  virtual ~Bootstrap() = default;

  /// This process's number, from 0.
  virtual int process() const = 0;
  virtual int process_count() const = 0;
  /// Messages to one process must arrive whole and in order. It must not wait for the receiver.
  virtual void send(int process, std::vector<std::byte> message) = 0;
  /// The next message from any other process, if one has come. It must not block.
  virtual std::optional<std::vector<std::byte>> receive() = 0;
};

}  // namespace troupe
