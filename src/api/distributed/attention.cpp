// Attention is split by its batch or by its heads, and needs no communication.
#include "api/distributed/parts.hpp"

namespace troupe::detail {
namespace {

// What each member needs of k or v, for its heads of q. `served` of those share one key head.
Tensors key_heads(const Call& call, const Tensor& keys, const GroupPlacement& queries,
                  Index served) {
  const Partition& heads = *queries.partition;
  if (!is_replicated(keys)) {
    if (!is_split_along(keys, -2) || placement_of(keys).partition->scaled(served) != heads) {
      call.reject(
          "each worker needs the key heads that serve its heads of q, {} for each; distribute q "
          "with a `unit` of that many heads, or use replicate on k and v",
          served);
    }
    return parts_of(Tensors{keys});
  }
  // A worker has whole groups of heads, or only a part of one group.
  for (const Segment& own : heads.segments) {
    const bool is_within_one =
        own.size() == heads.sizes[own.rank] && own.begin / served == (own.end - 1) / served;
    if (!is_within_one && (own.begin % served != 0 || own.end % served != 0)) {
      call.reject(
          "the split of q cuts through the {0} heads that share a key head; distribute it with a "
          "`unit` of {0} heads",
          served);
    }
  }
  std::vector<Tensors> pieces(parts_of(keys).size());
  for_own_segments(queries, [&](std::size_t member, const Segment& own) {
    pieces[member].push_back(
        slice(parts_of(keys)[member], -2, own.begin / served, divide_up(own.end, served)));
  });
  Tensors parts;
  for (const Tensors& own : pieces)
    parts.push_back(own.size() > 1 ? concatenate(own, -2) : own.empty() ? Tensor() : own[0]);
  return parts;
}

Tensor split_as_keys(const Tensor& q, const Tensor& k, const Tensor& v) {
  const int heads = q.rank() - 2;
  const Tensor& split_keys = is_split_along(k, heads) ? k : v;
  if (!is_replicated(q) || !is_split_along(split_keys, heads)) return q;
  const Partition& of_keys = *placement_of(split_keys).partition;
  return cut_to(q, placement_of(q).along(heads, of_keys.scaled(q.size(heads) / k.size(heads))));
}

}  // namespace

Tensor attend_on_group(const Call& call, const Tensor& q, const Tensor& k, const Tensor& v,
                       const AttendToShare& attend) {
  for (const Tensor* each : {&q, &k, &v}) {
    if (!is_replicated(*each) && !is_split_along(*each, -2))
      call.reject("q, k and v must each be split by their heads, or replicated");
  }
  const Tensor queries = split_as_keys(q, k, v);
  const auto shares = [&](const Tensor& x) {
    return is_replicated(queries)
               ? parts_of(Tensors{x})
               : key_heads(call, x, placement_of(queries), q.size(-2) / k.size(-2));
  };
  const Tensors keys = shares(k), values = shares(v);
  std::size_t next = 0;
  return map_parts(queries, [&](const Tensor& own) {
    const std::size_t member = next++;
    return own.count() == 0 ? empty_like(own) : attend(member, own, keys[member], values[member]);
  });
}

Attended attention_on_group(const Call& call, const Tensor& q, const Tensor& k, const Tensor& v,
                            const AttentionOptions& options, const Tensor& seeds, const Into& y,
                            const Into& log_sums, const AttendOnWorker& on_worker) {
  const int heads = q.rank() - 2;
  const Index served = q.size(heads) / k.size(heads);
  const Tensor queries = split_as_keys(q, k, v);
  const bool by_heads = is_split_along(queries, heads) && served != 0;
  const auto lineup = [](const Tensor* x) { return Lineup(x).needing(-3).needing(-1); };
  const int own_heads = by_heads ? heads : Lineup::whole;
  const auto by_score = [&](const Tensor& x) {
    Lineup own = Lineup::all_whole(x).with(-4, heads == 2 ? 0 : Lineup::whole).with(-3, own_heads);
    own.broadcasts = true;
    return own;
  };
  const PartsCall parts(
      call,
      {lineup(&queries), lineup(by_heads ? nullptr : &k).needing(-2),
       lineup(by_heads ? nullptr : &v).needing(-2), options.key_lengths, options.query_lengths,
       Lineup::all_whole(options.starts), by_score(options.bias), by_score(options.mask),
       Lineup(seeds).with(-1, own_heads)},
      {by_heads ? lineup(&y.tensor()) : lineup(&y.tensor()).needing(-2),
       Lineup(log_sums).with(-2, own_heads).needing(-1)});
  const Tensors keys = by_heads ? key_heads(call, k, parts.placement(), served) : Tensors{},
                values = by_heads ? key_heads(call, v, parts.placement(), served) : Tensors{};

  const std::vector<Attended> results = parts.each([&](const PartsCall::Member& part) -> Attended {
    const Tensor& own = part(queries);
    if (by_heads && own.size(heads) == 0) {
      const Tensor sums = transpose(select(own, -1, 0));
      return {empty_like(own), own.worker().empty(sums.shape(), wide_type(own))};
    }
    AttentionOptions of_part = options;
    for (Tensor AttentionOptions::* field :
         {&AttentionOptions::key_lengths, &AttentionOptions::query_lengths,
          &AttentionOptions::starts, &AttentionOptions::bias, &AttentionOptions::mask})
      of_part.*field = part(options.*field);
    return on_worker(own, by_heads ? keys[part.number] : part(k),
                     by_heads ? values[part.number] : part(v), of_part, part(seeds), part(y),
                     part(log_sums));
  });
  return {y.tensor().defined() ? y.tensor() : parts.join(results, &Attended::y),
          PartsCall::join(results, &Attended::log_sums,
                          parts.placement().along(by_heads ? heads - 1 : 0))};
}

}  // namespace troupe::detail
