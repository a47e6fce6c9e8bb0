// The kernel of small collectives over peer memory.
#include "kernels/cuda/common.cuh"
#include "kernels/peer_exchange.hpp"

namespace troupe::detail::kernels {
namespace {

// A look at the host's memory takes as long as a whole collective.
constexpr unsigned polls_for_each_look = 1024;
// They hold their SMs while they wait. Eight ranks' blocks also fit on one card together.
constexpr unsigned most_waiting_blocks = 32;

struct SystemLink {
  static __device__ void store(Line* to, Line line) {
    asm volatile("st.relaxed.sys.global.v2.b64 [%0], {%1, %2};" ::"l"(to), "l"(line.first),
                 "l"(line.second)
                 : "memory");
  }
  static __device__ Line load(const Line* from) {
    Line line{};
    asm volatile("ld.relaxed.sys.global.v2.b64 {%0, %1}, [%2];"
                 : "=l"(line.first), "=l"(line.second)
                 : "l"(from)
                 : "memory");
    return line;
  }
};

__global__ void __launch_bounds__(block_threads)
    exchange_with_peers(const __grid_constant__ PeerExchange job) {
  // It does not let the next kernel start early. That would hold SMs while this waits for peers.
  await_predecessor();
  SystemLink link;
  const volatile std::uint32_t* aborted = job.aborted;
  for (Index place = global_thread(); place < job.places();
       place += Index{most_waiting_blocks} * block_threads) {
    const std::uint32_t use = job.send(link, place);
    for (unsigned polls = 1; !job.try_finish(link, place, use); ++polls) {
      if (polls % polls_for_each_look == 0 && *aborted != 0) return;
    }
  }
}

}  // namespace

void launch_peer_exchange(Queue& queue, const PeerExchange& job) {
  launch_kernel(
      queue, exchange_with_peers,
      {std::min(blocks_for(job.places(), block_threads), most_waiting_blocks), block_threads}, job);
}

}  // namespace troupe::detail::kernels
