// Each collective, in two levels.
#include "actors/collectives/routes.hpp"

#include <algorithm>

namespace troupe::detail {

namespace {

class Router {
 public:
  Router(const Collective& collective, int leader, std::span<const View> operands)
      : plan_(collective),
        operands_(operands),
        leader_(leader),
        size_(static_cast<int>(collective.members.size())) {
    for (int rank = 0; rank < size_; ++rank) {
      if (is_local(rank)) local_.push_back(rank);
    }
  }

  Route route() && {
    using enum Collective::Kind;
    const Collective::Member& own = plan_.members[leader_];
    if (operands_[std::max(own.in, own.out)].layout.count() == 0) return {};
    if (plan_.is_direct() &&
        (plan_.kind == reduce || plan_.kind == reduce_scatter || plan_.kind == all_gather)) {
      call_directly();
      return std::move(route_);
    }
    if (plan_.kind == all_reduce) reduce_to_all();
    if (plan_.kind == reduce) reduce_to({plan_.root});
    if (plan_.kind == reduce_scatter) reduce_to(everyone());
    if (plan_.kind == broadcast) spread_root();
    if (plan_.kind == all_gather) gather();
    if (plan_.kind == all_to_all) swap_blocks();
    return std::move(route_);
  }

 private:
  using Kernels = std::vector<Route::Kernel>;

  bool is_local(int rank) const { return plan_.members[rank].leader == leader_; }
  bool alone() const { return plan_.leaders.size() == 1; }
  int peer(int rank) const { return plan_.members[rank].leader_rank; }
  int divisor() const { return plan_.op == ReduceOp::mean ? size_ : 1; }

  std::vector<int> everyone() const {
    std::vector<int> ranks(size_);
    for (int rank = 0; rank < size_; ++rank) ranks[rank] = rank;
    return ranks;
  }

  // As a vector. Data that is only moved is bytes, so that any type will do.
  View flat(int operand) const {
    View view = operands_[operand];
    const Index count = view.layout.count();
    view.layout = Layout::row_major(
        {plan_.reduces() ? count : count * static_cast<Index>(size_of(view.type))});
    if (!plan_.reduces()) view.type = DType::u8;
    return view;
  }
  View in(int rank) const { return flat(plan_.members[rank].in); }
  View out(int rank) const { return flat(plan_.members[rank].out); }

  Exchange one_way(Exchange::Kind kind, const View& data, int other, bool sends) const {
    Exchange step{.kind = kind, .peer = peer(other)};
    (sends ? step.in : step.out) = data;
    return step;
  }

  static void copy(Kernels& kernels, const View& to, const View& from) {
    if (to.data != from.data) kernels.push_back({op::Copy{}, {to, from}});
  }

  // Only the first output may be an input too, and then the first one.
  void combine(Kernels& kernels, const std::vector<View>& outs, std::vector<View> ins,
               int divisor) const {
    constexpr int most = op::Combine::max_buffers;
    const auto add = [&](std::vector<View> views, auto first, auto last, int by) {
      const op::Combine how{static_cast<int>(views.size()), plan_.op, by};
      views.insert(views.end(), first, last);
      kernels.push_back({how, std::move(views)});
    };
    while (std::ssize(ins) > most) {
      add({outs[0]}, ins.begin(), ins.begin() + most, 1);
      ins.erase(ins.begin() + 1, ins.begin() + most);
      ins[0] = outs[0];
    }
    // One input that is only passed on is copied.
    const Index written =
        ins.size() == 1 && divisor == 1 ? 0 : std::min<Index>(std::ssize(outs), most);
    if (written != 0) add({outs.begin(), outs.begin() + written}, ins.begin(), ins.end(), divisor);
    for (const View& other : std::span(outs).subspan(written))
      copy(kernels, other, written != 0 ? outs[0] : ins[0]);
  }

  void call_directly() {
    using enum Collective::Kind;
    Exchange step{.kind = plan_.kind == reduce           ? Exchange::Kind::reduce
                          : plan_.kind == reduce_scatter ? Exchange::Kind::reduce_scatter
                                                         : Exchange::Kind::all_gather,
                  .in = in(leader_),
                  .peer = plan_.kind == reduce ? peer(plan_.root) : 0,
                  .op = plan_.op};
    if (plan_.members[leader_].out >= 0) {
      step.out = out(leader_);
      combine(route_.after, {out(leader_)}, {out(leader_)}, divisor());
    }
    route_.exchanges.push_back(step);
  }

  void reduce_to_all() {
    std::vector<View> all;
    all.reserve(local_.size());
    for (const int rank : local_) all.push_back(in(rank));
    if (alone()) return combine(route_.before, all, all, divisor());
    combine(route_.before, {all[0]}, all, 1);
    route_.exchanges.push_back({Exchange::Kind::all_reduce, all[0], all[0], 0, plan_.op});
    combine(route_.after, all, {all[0]}, divisor());
  }

  // Each of `targets` gets one block of the combination.
  void reduce_to(const std::vector<int>& targets) {
    if (is_local(plan_.root)) std::iter_swap(local_.begin(), std::ranges::find(local_, plan_.root));
    for (Index block = 0; block < std::ssize(targets); ++block) {
      const int target = targets[block];
      std::vector<View> ins;
      ins.reserve(local_.size());
      for (const int rank : local_) ins.push_back(part_of(in(rank), block, std::ssize(targets)));
      if (alone()) {
        combine(route_.before, {out(target)}, ins, divisor());
        continue;
      }
      const View total = part_of(flat(plan_.members[leader_].spare), block, std::ssize(targets));
      combine(route_.before, {total}, ins, 1);
      route_.exchanges.push_back({Exchange::Kind::reduce, total, total, peer(target), plan_.op});
      if (is_local(target)) combine(route_.after, {out(target)}, {total}, divisor());
    }
  }

  void spread_root() {
    const View source = is_local(plan_.root) ? in(plan_.root) : out(leader_);
    if (!alone())
      route_.exchanges.push_back(
          one_way(Exchange::Kind::broadcast, source, plan_.root, is_local(plan_.root)));
    for (const int rank : local_) {
      if (rank != plan_.root) copy(route_.after, out(rank), source);
    }
  }

  void gather() {
    for (int rank = 0; rank < size_; ++rank) {
      const View block = part_of(out(leader_), rank, size_);
      if (is_local(rank)) copy(route_.before, block, in(rank));
      if (!alone())
        route_.exchanges.push_back(one_way(Exchange::Kind::broadcast, block, rank, is_local(rank)));
    }
    for (const int rank : local_) copy(route_.after, out(rank), out(leader_));
  }

  void swap_blocks() {
    for (int from = 0; from < size_; ++from) {
      for (int to = 0; to < size_; ++to) {
        // NCCL copies a rank's own block while it sends the others.
        if (is_local(from) && is_local(to) && !plan_.is_direct()) {
          copy(route_.before, part_of(out(to), from, size_), part_of(in(from), to, size_));
          continue;
        }
        if (is_local(from)) {
          route_.exchanges.push_back(
              one_way(Exchange::Kind::send, part_of(in(from), to, size_), to, true));
        }
        if (is_local(to)) {
          route_.exchanges.push_back(
              one_way(Exchange::Kind::receive, part_of(out(to), from, size_), from, false));
        }
      }
    }
  }

  const Collective& plan_;
  std::span<const View> operands_;
  int leader_;
  int size_;
  std::vector<int> local_;
  Route route_;
};

}  // namespace

View part_of(const View& view, Index index, Index count, Index grain) {
  const Index total = view.layout.count();
  const Index each = total / count / grain * grain;
  View part = view;
  part.data += index * each * static_cast<Index>(size_of(view.type));
  part.layout = Layout::row_major({index + 1 == count ? total - (index * each) : each});
  return part;
}

Route plan_route(const Collective& collective, int leader, std::span<const View> operands) {
  return Router(collective, leader, operands).route();
}

}  // namespace troupe::detail
