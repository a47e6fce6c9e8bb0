// Recording a model for each batch size, and running a batch in a slot.
#include "serve/batch_slot.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <mutex>
#include <thread>

#include <fmt/core.h>

#include <troupe/troupe.hpp>

#include "api/internal.hpp"
#include "core/prefetch.hpp"

namespace troupe::detail {

namespace {

constexpr int first_side_stream = 4;

// Only the start of a long copy needs a prefetch. The processor's own prefetcher fetches the rest.
constexpr std::size_t max_prefetch_bytes = 4096;

std::size_t row_bytes_of(const Tensor& pinned) {
  return pinned.count() / pinned.size(0) * size_of(pinned.dtype());
}

// The requests and their outputs are in the caches of the clients' cores, which allocated them.
// This moves them to the calling core before it writes to them.
void prefetch_outputs(std::span<const RequestPtr> requests) {
  for (const RequestPtr& request : requests) {
    prefetch_for_writing(request.get(), sizeof(Request));
    for (const HostArray& output : request->outputs)
      prefetch_for_writing(output.bytes().data(),
                           std::min(output.bytes().size(), max_prefetch_bytes));
  }
}

}  // namespace

BatchSlot::BatchSlot(ModelReplica& replica, int number, const std::vector<ServerInput>& inputs,
                     const Server::Model& model, const ServerOptions& options)
    : replica_(replica),
      stream_(replica.group.workers()[0].side_stream(first_side_stream + number)) {
  for (const ServerInput& input : inputs) {
    Shape shape{options.max_batch};
    for (const std::int64_t size : input.row) shape.push_back(size);
    const Tensor pinned = stream_.worker().empty_pinned(shape, input.dtype);
    const std::span<std::byte> bytes = pinned.host_bytes().get();
    std::ranges::fill(bytes, std::byte{0});
    inputs_.push_back({pinned, row_bytes_of(pinned), bytes.data()});
  }
  // The largest size is recorded first, so that the arena and the outputs never grow.
  for (std::int64_t rows = options.max_batch; rows > 0;
       rows = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(rows - 1)))) {
    programs_[rows] = record_size(rows, model, options);
  }
  for (const auto& [rows, program] : programs_) {
    try {
      run(rows, [] {});
    } catch (const Error& error) {
      // This warm-up runs on a batch of zeros, which a model need not accept.
      if (error.code() != ErrorCode::bad_index && error.code() != ErrorCode::user_function) throw;
    }
  }
}

Program BatchSlot::record_size(std::int64_t rows, const Server::Model& model,
                               const ServerOptions& options) {
  const auto require = [&](bool holds, const char* why) {
    if (!holds)
      throw Error(ErrorCode::invalid_argument,
                  fmt::format("{}: the model, given {} rows, must {}", options.name, rows, why));
  };
  return record(
      [&] {
        Tensors inputs;
        for (const Staging& input : inputs_)
          inputs.push_back(slice(input.pinned, 0, 0, rows).to(stream_.worker()));
        const Tensors outputs = model(replica_.weights, inputs);
        require(!outputs.empty() && (programs_.empty() || outputs.size() == outputs_.size()),
                "return one or more outputs, as many for every size");
        for (std::size_t i = 0; i < outputs.size(); ++i) {
          require(outputs[i].defined() && outputs[i].rank() > 0 && outputs[i].size(0) == rows,
                  "return that many in each output");
          if (programs_.empty()) {
            const Tensor pinned =
                outputs[i].worker().empty_pinned(outputs[i].shape(), outputs[i].dtype());
            outputs_.push_back({pinned, row_bytes_of(pinned)});
          }
          const Tensor place = slice(outputs_[i].pinned, 0, 0, rows);
          require(place.shape() == outputs[i].shape() && place.dtype() == outputs[i].dtype(),
                  "return rows of the same shape and type for every size");
          copy_(place, outputs[i]);
        }
      },
      {.name = options.name, .arena = arena_});
}

void BatchSlot::gather(std::span<const RequestPtr> requests, std::int64_t size) const {
  for (const RequestPtr& request : requests)
    prefetch_for_reading(request->inputs.data(), inputs_.size() * sizeof(HostArray));
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    const auto& [pinned, row_bytes, data] = inputs_[i];
    if (row_bytes == 0) continue;
    std::byte* to = data;
    for (const RequestPtr& request : requests) {
      const std::span<std::byte> from = request->inputs[i].bytes();
      std::memcpy(to, from.data(), from.size());
      to += from.size();
    }
    // The padding repeats the first row, so that it holds no bad index left by an earlier batch.
    for (; to != data + (size * row_bytes); to += row_bytes) std::memcpy(to, data, row_bytes);
  }
}

void BatchSlot::run(std::int64_t size, const std::function<void()>& while_running) {
  const StreamGuard guard(stream_);
  const PrivateFailures only_for_the_clients;
  {
    const std::shared_lock lock(replica_.weights_mutex);
    programs_.at(size).run();
  }
  std::vector<Future<std::span<std::byte>>> futures;
  futures.reserve(outputs_.size());
  for (const Staging& output : outputs_)
    futures.push_back(slice(output.pinned, 0, 0, size).host_bytes());
  // The input buffers may be reused only once they have been read. On one worker, finished outputs
  // imply that. With several workers, the inputs need a wait of their own.
  for (std::size_t i = 0; i < inputs_.size() && replica_.group.size() > 1; ++i)
    futures.push_back(inputs_[i].pinned.host_bytes());

  while_running();

  // Spin before blocking, since waking this thread would add much to a small batch's latency.
  const auto spin_end = ServerClock::now() + std::chrono::microseconds(500);
  while (stream_.worker().backend() == Backend::cuda && !futures[0].ready() &&
         ServerClock::now() < spin_end)
    std::this_thread::yield();
  std::exception_ptr failure;
  for (std::size_t i = 0; i < futures.size(); ++i) {
    try {
      std::byte* data = futures[i].get().data();
      if (i < outputs_.size()) outputs_[i].data = data;
    } catch (const Error&) {
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void BatchSlot::scatter(std::span<const RequestPtr> requests) const {
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    const std::byte* from = outputs_[i].data;
    for (const RequestPtr& request : requests) {
      const std::span<std::byte> to = request->outputs[i].bytes();
      if (!to.empty()) std::memcpy(to.data(), from, to.size());
      from += to.size();
      request->answered = true;
    }
  }
}

std::size_t BatchSlot::output_bytes(std::int64_t rows) const {
  std::size_t bytes = 0;
  for (const Staging& output : outputs_) bytes += rows * output.row_bytes;
  return bytes;
}

HostArrays BatchSlot::make_outputs(std::int64_t rows) const {
  HostArrays arrays;
  arrays.reserve(outputs_.size());
  for (const Staging& output : outputs_) {
    Shape shape = output.pinned.shape();
    shape[0] = rows;
    arrays.emplace_back(shape, output.pinned.dtype());
  }
  return arrays;
}

void BatchSlot::prefetch_inputs(std::int64_t rows) const {
  for (const Staging& input : inputs_)
    prefetch_for_writing(input.data,
                         std::min(padded_size(rows) * input.row_bytes, 16 * max_prefetch_bytes));
}

void BatchSlot::run_batch(std::span<const RequestPtr> requests,
                          const std::function<void()>& while_running,
                          const std::function<void()>& on_device_done) {
  std::int64_t rows = 0;
  for (const RequestPtr& request : requests) rows += request->rows;
  std::optional<Error> failure;
  try {
    gather(requests, padded_size(rows));
    run(padded_size(rows), [&] {
      while_running();
      prefetch_outputs(requests);
    });
    on_device_done();
    return scatter(requests);
  } catch (const Error& error) {
    failure = error;
  } catch (const std::bad_alloc&) {
    failure = Error(ErrorCode::out_of_memory, "submit: the host is out of memory");
  }
  if (requests.size() == 1 || replica_.failure()) {
    for (const RequestPtr& request : requests) request->error = failure;
    return;
  }
  run_batch(requests.first(requests.size() / 2), [] {}, [] {});
  run_batch(requests.subspan(requests.size() / 2), [] {}, [] {});
}

}  // namespace troupe::detail
