// One leader's NCCL communicator. It is non-blocking, since only such a one can be abandoned safely
// when another leader fails.
#include "device/cuda/communicator.hpp"

#include <bit>
#include <thread>

#include "device/cuda/check.hpp"
#include "device/cuda/share.hpp"

namespace troupe::detail {
namespace {

ncclDataType_t nccl_type(DType type) {
  switch (type) {
    case DType::u8:
      return ncclUint8;
    case DType::i8:
      return ncclInt8;
    case DType::i32:
      return ncclInt32;
    case DType::i64:
      return ncclInt64;
    case DType::f16:
      return ncclFloat16;
    case DType::bf16:
      return ncclBfloat16;
    case DType::f32:
      return ncclFloat32;
    case DType::f64:
      return ncclFloat64;
    default:
      throw Error(ErrorCode::device, "NCCL cannot combine " + std::string(to_string(type)));
  }
}

ncclRedOp_t nccl_op(ReduceOp op) {
  if (op == ReduceOp::product) return ncclProd;
  return op == ReduceOp::min ? ncclMin : op == ReduceOp::max ? ncclMax : ncclSum;
}

ncclResult_t post(const Exchange& step, ncclComm_t communicator, cudaStream_t stream) {
  void* data = step.data.data;
  const std::size_t count = step.data.layout.count();
  const ncclDataType_t type = nccl_type(step.data.type);
  switch (step.kind) {
    case Exchange::Kind::all_reduce:
      return ncclAllReduce(data, data, count, type, nccl_op(step.op), communicator, stream);
    case Exchange::Kind::reduce:
      return ncclReduce(data, data, count, type, nccl_op(step.op), step.peer, communicator, stream);
    case Exchange::Kind::broadcast:
      return ncclBroadcast(data, data, count, type, step.peer, communicator, stream);
    case Exchange::Kind::send:
      return ncclSend(data, count, type, step.peer, communicator, stream);
    default:
      return ncclRecv(data, count, type, step.peer, communicator, stream);
  }
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Owner owner, const Rendezvous& rendezvous, const GiveUp& give_up)
      : Communicator(owner) {
    const ContextKeeper keeper;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t communicator = nullptr;
    const ncclResult_t status = ncclCommInitRankConfig(
        &communicator, static_cast<int>(rendezvous.processes.size()),
        std::bit_cast<ncclUniqueId>(rendezvous.id), rendezvous.rank, &config);
    communicator_.reset(communicator);
    finish_call(status, give_up);
  }

  void abort() noexcept override {
    const std::lock_guard lock(mutex_);
    communicator_.reset();
  }

 private:
  void run(DeviceStream& stream, std::span<const Exchange> steps, const GiveUp& give_up) override {
    const std::lock_guard lock(mutex_);
    if (!communicator_) throw Error(ErrorCode::device, "the communicator has been aborted");
    const ContextKeeper keeper;
    check(ncclGroupStart());
    ncclResult_t refusal = ncclSuccess;
    for (const Exchange& step : steps) {
      const ncclResult_t status =
          post(step, communicator_.get(), static_cast<cudaStream_t>(stream.native()));
      if (status != ncclSuccess && status != ncclInProgress) refusal = status;
    }
    const ncclResult_t status = ncclGroupEnd();
    check(refusal);
    finish_call(status, give_up);
  }

  // Until a call stops being in progress, its kernel may not be on the stream.
  void finish_call(ncclResult_t status, const GiveUp& give_up,
                   std::source_location where = std::source_location::current()) {
    while (status == ncclInProgress) {
      if (give_up()) throw Error(ErrorCode::device, "another leader left the collective");
      std::this_thread::yield();
      check(ncclCommGetAsyncError(communicator_.get(), &status), where);
    }
    check(status, where);
    // NCCL probes features with calls that may fail, and leaves their status behind.
    static_cast<void>(cudaGetLastError());
  }

  /// An abort is safe only while no thread is inside a call.
  std::mutex mutex_;
  // Unlike ncclCommDestroy, this waits for no peer. A healthy one has no work left by then.
  Owned<ncclComm_t, ncclCommAbort> communicator_;
};

}  // namespace

CommunicatorId make_nccl_id() {
  ncclUniqueId id;
  check(ncclGetUniqueId(&id));
  return std::bit_cast<CommunicatorId>(id);
}

std::unique_ptr<Communicator> connect_nccl(Owner owner, const Rendezvous& rendezvous,
                                           const GiveUp& give_up) {
  return std::make_unique<NcclCommunicator>(owner, rendezvous, give_up);
}

}  // namespace troupe::detail
