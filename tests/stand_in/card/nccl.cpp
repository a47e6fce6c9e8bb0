// A communicator belongs to the GPU that was current at its start. NCCL selects that GPU by itself
// in each call, so any may be current, but the stream and the buffers must suit the communicator.
#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>

#include <nccl.h>

#include "card/address_space.hpp"
#include "card/chain.hpp"

namespace troupe::stand_in {
namespace {

// The first version that lets several ranks share a card.
constexpr int least_nccl = NCCL_VERSION(2, 30, 3);

struct Member {
  int gpu = 0;
  /// The unique id and the GPU. Empty for a child.
  std::string seat{};
  /// Where a split that is in progress will put its child.
  ncclComm_t* child = nullptr;
};

auto& members() { return lasting<Registry<ncclComm_t, Member>>(); }
auto& seats() { return lasting<Registry<std::string, int>>(); }

template <class Init>
ncclResult_t join(const char* call, const ncclComm_t* communicator, int ranks,
                  const ncclUniqueId& id, int rank, const Init& init) {
  int version = 0;
  NEXT(ncclGetVersion)(&version);
  if (ranks > 1 && version < least_nccl) {
    report(call, "ranks can share a card from NCCL 2.30.3 on, and this is version %d", version);
    return ncclInvalidUsage;
  }
  const Member member{current_gpu,
                      std::string(id.internal, sizeof(id)) + std::to_string(current_gpu)};
  if (strict()) {
    if (const int first = seats().add_if_new(member.seat, rank); first != rank) {
      report(call, "ranks %d and %d are both on GPU %d", first, rank, current_gpu);
      return ncclInvalidUsage;
    }
  }
  const ncclResult_t status = init();
  if (status == ncclSuccess || status == ncclInProgress) {
    members().add(*communicator, member);
  } else {
    seats().forget(member.seat);
  }
  return status;
}

void leave(ncclComm_t communicator) {
  if (const auto member = members().find(communicator)) seats().forget(member->seat);
  members().forget(communicator);
}

void adopt_child(ncclComm_t parent) {
  const std::optional<Member> member = members().find(parent);
  if (!member || member->child == nullptr || *member->child == nullptr) return;
  members().add(*member->child, {member->gpu});
  members().change(parent, [](Member& known) { known.child = nullptr; });
}

bool is_root(ncclComm_t communicator, int root) {
  int rank = -1;
  return strict() && NEXT(ncclCommUserRank)(communicator, &rank) == ncclSuccess && rank == root;
}

ncclResult_t check_call(const char* call, ncclComm_t communicator, cudaStream_t stream,
                        size_t count, std::initializer_list<const void*> buffers) {
  if (!strict() || count == 0) return ncclSuccess;
  const std::optional<Member> member = members().find(communicator);
  if (!member) return ncclSuccess;
  if (const int gpu = owners<cudaStream_t>().find(stream).value_or(member->gpu);
      gpu != member->gpu) {
    report(call, "the communicator is GPU %d's, but the stream is GPU %d's", member->gpu, gpu);
    return ncclUnhandledCudaError;
  }
  return check_pointers(call, member->gpu, buffers) ? ncclSuccess : ncclInvalidArgument;
}

bool stays_a_chain(unsigned flags) {
  return flags == cudaStreamSetCaptureDependencies && needs_chains();
}

}  // namespace

bool needs_chains() {
  return (strict() ? seats().size() : settings().gpus) > (settings().branches ? 2U : 1U);
}

extern "C" {

#if CUDART_VERSION >= 13000
cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t stream, cudaGraphNode_t* nodes,
                                                const cudaGraphEdgeData* edges, size_t count,
                                                unsigned flags) {
  if (stays_a_chain(flags)) return cudaSuccess;
  return NEXT(cudaStreamUpdateCaptureDependencies)(stream, nodes, edges, count, flags);
}
#else
cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t stream, cudaGraphNode_t* nodes,
                                                size_t count, unsigned flags) {
  if (stays_a_chain(flags)) return cudaSuccess;
  return NEXT(cudaStreamUpdateCaptureDependencies)(stream, nodes, count, flags);
}
#endif

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return join(__func__, communicator, ranks, id, rank,
              [&] { return NEXT(ncclCommInitRankConfig)(communicator, ranks, id, rank, config); });
}

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int ranks, ncclUniqueId id, int rank) {
  return join(__func__, communicator, ranks, id, rank,
              [&] { return NEXT(ncclCommInitRank)(communicator, ranks, id, rank); });
}

ncclResult_t ncclCommInitAll(ncclComm_t* communicators, int ranks, const int* devices) {
  std::vector<int> gpus;
  for (int rank = 0; rank < ranks; ++rank) {
    const int gpu = devices != nullptr ? devices[rank] : rank;
    if (!check_ordinal(__func__, gpu)) return ncclInvalidArgument;
    if (std::ranges::count(gpus, gpu) > 0) {
      report(__func__, "GPU %d is listed twice", gpu);
      return ncclInvalidUsage;
    }
    gpus.push_back(gpu);
  }
  ncclUniqueId id;
  ncclResult_t status = NEXT(ncclGetUniqueId)(&id);
  if (status != ncclSuccess) return status;
  const int callers_gpu = current_gpu;
  NEXT(ncclGroupStart)();
  for (int rank = 0; rank < ranks && status == ncclSuccess; ++rank) {
    current_gpu = gpus[rank];
    status = stand_in::ncclCommInitRank(&communicators[rank], ranks, id, rank);
  }
  current_gpu = callers_gpu;
  const ncclResult_t end = NEXT(ncclGroupEnd)();
  return status != ncclSuccess ? status : end;
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* child,
                           ncclConfig_t* config) {
  const std::optional<Member> member = members().find(parent);
  const ncclResult_t status = NEXT(ncclCommSplit)(parent, color, key, child, config);
  if (!member || color == NCCL_SPLIT_NOCOLOR || (status != ncclSuccess && status != ncclInProgress))
    return status;
  members().change(parent, [&](Member& known) { known.child = child; });
  adopt_child(parent);
  return status;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
  const ncclResult_t status = NEXT(ncclCommGetAsyncError)(communicator, state);
  if (strict() && status == ncclSuccess && *state == ncclSuccess) adopt_child(communicator);
  return status;
}

ncclResult_t ncclCommCuDevice(ncclComm_t communicator, int* device) {
  const ncclResult_t status = NEXT(ncclCommCuDevice)(communicator, device);
  if (const auto member = members().find(communicator); member && status == ncclSuccess)
    *device = member->gpu;
  return status;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  leave(communicator);
  return NEXT(ncclCommAbort)(communicator);
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  leave(communicator);
  return NEXT(ncclCommDestroy)(communicator);
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t communicator, cudaStream_t stream) {
  if (const auto refusal = check_call(__func__, communicator, stream, count, {in, out}))
    return refusal;
  return NEXT(ncclAllReduce)(in, out, count, type, op, communicator, stream);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t communicator, cudaStream_t stream) {
  if (const auto refusal = check_call(__func__, communicator, stream, count, {in, out}))
    return refusal;
  return NEXT(ncclReduceScatter)(in, out, count, type, op, communicator, stream);
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t communicator, cudaStream_t stream) {
  if (const auto refusal = check_call(__func__, communicator, stream, count, {in, out}))
    return refusal;
  return NEXT(ncclAllGather)(in, out, count, type, communicator, stream);
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t communicator, cudaStream_t stream) {
  const void* written = is_root(communicator, root) ? out : nullptr;
  if (const auto refusal = check_call(__func__, communicator, stream, count, {in, written}))
    return refusal;
  return NEXT(ncclReduce)(in, out, count, type, op, root, communicator, stream);
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t communicator, cudaStream_t stream) {
  const void* read = is_root(communicator, root) ? in : nullptr;
  if (const auto refusal = check_call(__func__, communicator, stream, count, {read, out}))
    return refusal;
  return NEXT(ncclBroadcast)(in, out, count, type, root, communicator, stream);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  if (const auto refusal = check_call(__func__, communicator, stream, count, {in})) return refusal;
  return NEXT(ncclSend)(in, count, type, peer, communicator, stream);
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  if (const auto refusal = check_call(__func__, communicator, stream, count, {out})) return refusal;
  return NEXT(ncclRecv)(out, count, type, peer, communicator, stream);
}
}
}  // namespace troupe::stand_in
