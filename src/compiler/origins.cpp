// One rule for each kind of op. core/op.hpp says what its operands are.
#include "compiler/origins.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "kernels/formulas.hpp"

namespace troupe::detail {
namespace {

using Tag = Origins::Tag;

// Bit r is for the values of request r, and the next for the padding's. The three after those are
// for the requests' positions, and the last is for the starts.
constexpr Tag value_bits = 0x0f, position_bits = 0x70, starts_bit = 0x80;

constexpr Tag values_of(std::size_t request) { return 1U << request; }
constexpr Tag positions_of(std::size_t request) { return 0x10U << request; }

// Calls `visit` with each element's offset in both layouts, which have one shape.
template <class Visit>
void for_each_pair(const Layout& a, const Layout& b, const Visit& visit, int axis, Index in_a,
                   Index in_b) {
  if (axis == a.rank()) return visit(in_a, in_b);
  const Index size = a.shape[axis], step_a = a.strides[axis], step_b = b.strides[axis];
  for (Index i = 0; i < size; ++i, in_a += step_a, in_b += step_b)
    axis + 1 == a.rank() ? visit(in_a, in_b) : for_each_pair(a, b, visit, axis + 1, in_a, in_b);
}

template <class Visit>
void for_each_pair(const Layout& a, const Shape& smaller, const Visit& visit) {
  const Layout b = Layout::row_major(smaller).broadcast(a.shape).value_or(Layout{});
  for_each_pair(a, b, visit, 0, a.offset, 0);
}

// For one that is contiguous, or that only gains axes of size 1.
Operand seen_as(Operand operand, const Shape& shape) {
  operand.layout = operand.layout.reshaped(shape).value_or(operand.layout);
  return operand;
}

Operand as_column(const Operand& vector) { return seen_as(vector, {vector.layout.count(), 1}); }

Operand with_second_and_third_swapped(Operand operand) {
  std::swap(operand.layout.shape[1], operand.layout.shape[2]);
  std::swap(operand.layout.strides[1], operand.layout.strides[2]);
  return operand;
}

Operand rows_between(Operand operand, Index begin, Index end) {
  operand.layout.offset += begin * operand.layout.strides[0];
  operand.layout.shape[0] = end - begin;
  return operand;
}

}  // namespace

Origins::Origins(std::span<const Operand> inputs, const std::optional<Operand>& starts,
                 const std::optional<Operand>& positions, const std::vector<Index>& lengths)
    : rows_(inputs[0].layout.shape[0]) {
  for (const Index length : lengths) starts_.push_back(starts_.back() + length);
  for (const Operand& input : inputs) write(input, {{}, {values_of(most_requests)}});
  for (std::size_t request = 0; request < lengths.size(); ++request) {
    const Index begin = starts_[request], end = starts_[request + 1];
    for (const Operand& input : inputs)
      write(rows_between(input, begin, end), {{}, {values_of(request)}});
    if (positions) write(rows_between(*positions, begin, end), {{}, {positions_of(request)}});
  }
  if (!starts) return;
  write(*starts, {{}, {starts_bit}});
  starts_count_ = starts->layout.count();
}

Origins::Tags Origins::read(const Operand& operand, std::initializer_list<int> joined) const {
  const auto found = tags_.find(operand.buffer.id);
  if (found == tags_.end()) return {};
  Tags tags{operand.layout.shape};
  for (const int axis : joined) {
    if (axis >= 0) tags.shape[axis] = 1;
  }
  tags.at.assign(tags.shape.count(), 0);
  for_each_pair(operand.layout, tags.shape,
                [from = found->second.data(), to = tags.at.data()](Index there, Index here) {
                  to[here] |= from[there];
                });
  return tags;
}

void Origins::write(const Operand& operand, const Tags& tags) {
  if (all_of(tags) == 0 && !tags_.contains(operand.buffer.id)) return;
  const auto is_mixed = [](Tag tag) { return std::popcount<Tag>(tag & value_bits) > 1; };
  if (first_mixing_op_.empty() && std::ranges::any_of(tags.at, is_mixed)) first_mixing_op_ = op_;
  std::vector<Tag>& all = tags_[operand.buffer.id];
  all.resize(operand.buffer.bytes / size_of(operand.type));
  for_each_pair(operand.layout, tags.shape,
                [from = tags.at.data(), to = all.data()](Index there, Index here) {
                  to[there] = from[here];
                });
}

Origins::Tags Origins::join(const Tags& a, const Tags& b) {
  if (a.shape.rank() < b.shape.rank()) return join(b, a);
  Tags both{a.shape};
  for (int axis = 0, added = a.shape.rank() - b.shape.rank(); axis < b.shape.rank(); ++axis) {
    if (b.shape[axis] != 1) both.shape[added + axis] = b.shape[axis];
  }
  both.at.assign(both.shape.count(), 0);
  for (const Tags* each : {&a, &b}) {
    for_each_pair(Layout::row_major(both.shape), each->shape,
                  [from = each->at.data(), to = both.at.data()](Index there, Index here) {
                    to[there] |= from[here];
                  });
  }
  return both;
}

Tag Origins::all_of(const Tags& tags) {
  return std::accumulate(tags.at.begin(), tags.at.end(), Tag{0}, std::bit_or<>());
}

std::vector<Index> Origins::segments(const Operand& starts, Index tokens) const {
  const bool is_own = tokens == rows_ && read(starts).at == std::vector(starts_count_, starts_bit);
  return is_own ? starts_ : std::vector<Index>();
}

void Origins::give_up_on(const Node& node) {
  const auto has_tags = [&](const Operand& each) { return all_of(read(each)) != 0; };
  if (std::ranges::any_of(node.operands, has_tags)) is_certain_ = false;
  for (const Operand& each : node.operands) {
    if (each.access == Access::write) write(each, {});
  }
}

void Origins::follow_map(const Node& node) {
  const auto* map = std::get_if<op::Map>(&node.op);
  Tags tags;
  for (const Operand& input : std::span(node.operands).subspan(1)) {
    tags = join(tags, read(input));
    // A choice by position may well leave out just the values of the other requests.
    const bool is_condition = map != nullptr && &input == &node.operands[1] &&
                              map->formula == kernels::Formulas::id<kernels::formula::Where>();
    if (is_condition && all_of(tags) != 0 && (all_of(tags) & value_bits) == 0)
      return give_up_on(node);
  }
  for (Tag& tag : tags.at) {
    // What is computed from the starts can no longer stand for them.
    if (map != nullptr && (tag & starts_bit) != 0) tag |= position_bits;
  }
  write(node.operands[0], tags);
}

// Each result depends on its row of each matrix. A vector is as long as a row, but for a loss's.
void Origins::follow_rows(const Node& node) {
  const bool is_loss = std::holds_alternative<op::CrossEntropy>(node.op);
  Tags tags;
  for (const Operand& each : node.operands) {
    if (each.access != Access::read) continue;
    tags = join(tags, each.layout.rank() == 2 ? read(each, {1})
                      : is_loss               ? read(as_column(each))
                                              : read(each, {0}));
  }
  for (const Operand& each : node.operands) {
    if (each.access != Access::read) write(each.layout.rank() == 2 ? each : as_column(each), tags);
  }
}

void Origins::follow_attention(const Node& node, const op::AttentionMask& mask) {
  const std::vector<NodeOperand>& all = node.operands;
  const Shape shape = all[2].layout.shape;
  const Index batch = shape[0], queries = shape[1], heads = shape[2], keys = all[3].layout.shape[1],
              key_heads = all[3].layout.shape[2];
  const std::vector<Index> starts =
      mask.has_starts ? segments(all[5], queries) : std::vector<Index>{0, queries};
  if (starts.empty()) return give_up_on(node);
  const auto zeros = [](const Shape& of) { return Tags{of, std::vector<Tag>(of.count())}; };
  Tags tags = join(zeros({batch, queries, heads, 1}), read(all[2], {3}));
  const auto own = named(op::Attention{.mask = mask}, all).mask;
  for (const Operand* lengths : {own.key_lengths, own.query_lengths}) {
    if (lengths != nullptr) tags = join(tags, read(seen_as(*lengths, {batch, 1, 1, 1})));
  }
  for (const Operand* by_score : {own.changes.bias, own.changes.mask}) {
    if (by_score == nullptr) continue;
    // Its values may be what keeps packed requests apart, or its others may never be read.
    if (batch == 1 && queries == rows_ && (!mask.has_starts || all_of(read(*by_score)) != 0))
      return give_up_on(node);
    tags = join(tags, read(with_second_and_third_swapped(*by_score), {3}));
  }
  const Tags seen =
      join(zeros({batch, keys, key_heads, 1}), join(read(all[3], {3}), read(all[4], {3})));
  for (Index line = 0; line < batch * heads; ++line) {
    const Index item = line / heads, head = line % heads, key_head = head / (heads / key_heads);
    for (std::size_t part = 0; part + 1 < starts.size(); ++part) {
      Tag so_far = 0;
      for (Index query = starts[part], key = query; query < starts[part + 1]; ++query) {
        for (const Index end = (mask.causal ? query + 1 : starts[part + 1]) + keys - queries;
             key < end; ++key)
          so_far |= seen.at[(((item * keys) + key) * key_heads) + key_head];
        tags.at[(((item * queries) + query) * heads) + head] |= so_far;
      }
    }
  }
  write(all[0], tags);
  Operand log_sums = with_second_and_third_swapped(all[1]);
  log_sums.layout.push_back(1, 0);
  write(log_sums, tags);
}

void Origins::follow_pool(const Node& node) {
  const Operand &out = node.operands[0], &in = node.operands[1];
  const std::vector<Index> starts = segments(node.operands[2], in.layout.shape[0]);
  if (starts.empty()) return give_up_on(node);
  write(out, {});
  for (Index part = 0; part + 1 < std::ssize(starts); ++part)
    write(rows_between(out, part, part + 1),
          read(rows_between(in, starts[part], starts[part + 1]), {0}));
}

// `tags` are [outer, n, inner]. Each result depends on so many neighbours along n.
void Origins::follow_window(const Node& node, const Tags& tags, Index before, Index after) {
  if (tags.shape.rank() == 0) return write(node.operands[0], tags);
  const Index length = tags.shape[1], inner = tags.shape[2];
  Tags joined = tags;
  for (Index i = 0; i < tags.shape.count(); ++i) {
    const Index at = i / inner % length;
    if (before >= length && at > 0) joined.at[i] |= joined.at[i - inner];
    for (Index other = before >= length ? at : std::max<Index>(at - before, 0);
         other <= std::min(at + after, length - 1); ++other)
      joined.at[i] |= tags.at[i + ((other - at) * inner)];
  }
  const Operand& out = node.operands[0];
  write(seen_as(out, {tags.shape[0], length, out.layout.count() / (tags.shape[0] * length)}),
        joined);
}

// Each result depends on all of its plane, but for the axes along which the op changes nothing.
void Origins::follow_planes(const Node& node) {
  const auto* convolve = std::get_if<op::Convolve>(&node.op);
  const auto* resample = std::get_if<op::Resample>(&node.op);
  if (convolve != nullptr && convolve->result == op::Convolve::filter) return give_up_on(node);
  const std::vector<NodeOperand>& all = node.operands;
  const Operand& out = all[0];
  const bool has_filter_last = convolve != nullptr && convolve->result == op::Convolve::response;
  const Operand& in = has_filter_last ? all[1] : all.back();
  const Operand& filter = has_filter_last ? all.back() : all[1];
  const auto mixed = [&](int axis) {
    const op::Slide slide =
        convolve != nullptr ? convolve->slides.at(axis - 1) : resample->axes.at(axis - 1).slide;
    const bool is_one_tap = convolve != nullptr ? filter.layout.shape[axis] == 1
                                                : resample->axes.at(axis - 1).size == 1 &&
                                                      resample->axes.at(axis - 1).scale == 1;
    return is_one_tap && slide.stride == 1 && out.layout.shape[axis] == in.layout.shape[axis]
               ? -1
               : axis;
  };
  Tags tags = read(in, {mixed(1), mixed(2), convolve != nullptr ? 3 : -1});
  if (convolve != nullptr) {
    // The filter's outputs are the last axis of the response.
    const Tags of_filter = read(filter, {1, 2, 3});
    tags = join(tags, has_filter_last ? Tags{{std::ssize(of_filter.at)}, of_filter.at}
                                      : Tags{{}, {all_of(of_filter)}});
  }
  for (const Operand& each : all) {
    if (each.access == Access::write) write(each, tags);
  }
}

// All of a collective's operands are contiguous.
void Origins::follow_collective(const Node& node) {
  using Kind = Collective::Kind;
  const Collective& plan = *node.collective;
  if (plan.kind != Kind::all_reduce && plan.kind != Kind::all_gather) return give_up_on(node);
  const auto flat = [&](int operand) {
    return seen_as(node.operands[operand], {node.operands[operand].layout.count()});
  };
  std::vector<Tags> given;
  given.reserve(plan.members.size());
  for (const Collective::Member& member : plan.members) given.push_back(read(flat(member.in)));
  const Index count = flat(plan.members[0].in).layout.count();
  const Tags joined = std::accumulate(given.begin(), given.end(), Tags{}, join);
  for (const Collective::Member& member : plan.members) {
    if (plan.kind == Kind::all_reduce) write(flat(member.out), joined);
    for (Index rank = 0; plan.kind == Kind::all_gather && rank < std::ssize(given); ++rank)
      write(rows_between(flat(member.out), rank * count, (rank + 1) * count), given[rank]);
  }
}

void Origins::follow_gather(const Node& node) {
  const std::vector<NodeOperand>& all = node.operands;
  // Which rows of a table it takes depends on the indices' values.
  const Tag table = all.size() > 2 ? all_of(read(all[1], {0, 1})) : 0;
  const Tags indices = read(as_column(all.back()));
  if (table != 0) is_certain_ = false;
  // A client can choose any row.
  write(all[0], (all_of(indices) & value_bits) != 0 ? join(indices, {{}, {table}}) : indices);
}

void Origins::follow(const Node& node) {
  if (node.collective && !node.collective->crosses_processes()) return follow_collective(node);
  if (node.kind != Node::Kind::op && node.kind != Node::Kind::cross_worker) return give_up_on(node);
  const std::vector<NodeOperand>& all = node.operands;
  const auto is = [&]<class... Kinds>(Kinds... /*kinds*/) {
    return (std::holds_alternative<Kinds>(node.op) || ...);
  };
  if (is(op::Copy{}, op::Map{}, op::Float8Cast{})) return follow_map(node);
  if (is(op::Softmax{}, op::SoftmaxGrad{}, op::Norm{}, op::TopK{}, op::CrossEntropy{}))
    return follow_rows(node);
  if (is(op::Pool{})) return follow_pool(node);
  if (is(op::Convolve{}, op::Resample{})) return follow_planes(node);
  if (const auto* attention = std::get_if<op::Attention>(&node.op))
    return follow_attention(node, attention->mask);
  if (is(op::Cumsum{})) return follow_window(node, read(all[1]), all[1].layout.shape[1], 0);
  if (is(op::ExpandFrames{})) {
    const Shape frames = all[1].layout.shape;
    const Index context = all[0].layout.shape[1] / frames[1] / 2;
    return follow_window(node, read(seen_as(all[1], {1, frames[0], frames[1]}), {2}), context,
                         context);
  }
  if (const auto* quantize = std::get_if<op::Quantize>(&node.op);
      quantize != nullptr && !quantize->has_transposed) {
    write(all[0], read(all[3]));
    return write(all[1], join(read(all[2]), read(all[3])));
  }
  if (is(op::Matmul{}, op::ScaledMatmul{})) {
    Tags tags = join(read(all[1], {2}), read(all[2], {1}));
    for (const Operand& more : std::span(all).subspan(3)) tags = join(tags, read(more));
    return write(all[0], all[0].access == Access::update ? join(tags, read(all[0])) : tags);
  }
  if (is(op::Reduce{})) {
    const Shape folded = all.back().layout.shape;
    const Tags tags = read(all.back(), {1});
    for (const Operand& out : std::span(all).first(all.size() - 1))
      write(seen_as(out, {folded[0], 1, folded[2]}), tags);
    return;
  }
  if (is(op::Rotary{})) {
    const Shape lines = all[2].layout.shape;
    const Tags tags = join(read(all[1], {3}), read(seen_as(all[2], {lines[0], lines[1], 1, 1})));
    return write(all[0], all.size() > 3 ? join(tags, read(all[3], {0})) : tags);
  }
  if (is(op::GatherAlong{})) return write(all[0], join(read(all[1], {1}), read(all[2])));
  if (is(op::GatherRows{}, op::OneHot{})) return follow_gather(node);
  if (is(op::ScatterRows{}) && (all_of(read(all[2])) & value_bits) != 0)
    return write(all[0], join(join(read(all[0]), read(all[1], {0})), {{}, {all_of(read(all[2]))}}));
  if (is(op::Random{}) && all.size() == 3) return write(all[1], read(all[2]));
  give_up_on(node);
}

void Origins::follow(std::span<const Node> nodes, std::span<const Operand> kept) {
  std::unordered_map<BufferId, const Node*> last_uses;
  for (const Node& node : nodes) {
    for (const Operand& each : node.operands) last_uses[each.buffer.id] = &node;
  }
  for (const Operand& each : kept) last_uses[each.buffer.id] = nullptr;
  for (const Node& node : nodes) {
    op_ = node.name;
    follow(node);
    for (const Operand& each : node.operands) {
      if (last_uses[each.buffer.id] == &node) tags_.erase(each.buffer.id);
    }
  }
}

bool Origins::has_others_values(const Operand& output, bool is_pooled) {
  Tag others = 0;
  for (Index request = 0; request + 1 < std::ssize(starts_); ++request) {
    const Operand answer = is_pooled ? rows_between(output, request, request + 1)
                                     : rows_between(output, starts_[request], starts_[request + 1]);
    others |= all_of(read(answer)) & ~(values_of(request) | positions_of(request));
  }
  if ((others & ~value_bits) != 0) is_certain_ = false;
  return (others & value_bits) != 0;
}

}  // namespace troupe::detail
