// Views, copies, indexing, products and random numbers.
#include "bindings.hpp"

namespace troupe::python {
namespace {

void bind_views(nb::module_& module) {
  using Sizes = std::vector<std::int64_t>;
  module
      .def("slice", slice, "x"_a, "axis"_a, "begin"_a, "end"_a, "step"_a = 1,
           "A view of a range along an axis.")
      .def("select", nb::overload_cast<const Tensor&, int, std::int64_t>(troupe::select), "x"_a,
           "axis"_a, "index"_a, "A view of one position, without that axis.")
      .def("reshape", reshape, "x"_a, "shape"_a,
           "A view; one size may be -1. It never copies, so it may need `contiguous(x)`.")
      .def("reshape_or_copy", reshape_or_copy, "x"_a, "shape"_a, unlocked,
           "A view if it can be, and otherwise a copy that cannot be written.")
      .def("permute", permute, "x"_a, "axes"_a, "A view whose axis i is axis `axes[i]` of `x`.")
      .def("transpose", transpose, "x"_a, "first"_a = -2, "second"_a = -1,
           "A view with two axes swapped.")
      .def("broadcast_to", broadcast_to, "x"_a, "shape"_a,
           "A view that can be read, but not written.")
      .def("unsqueeze", unsqueeze, "x"_a, "axis"_a, "A view with a new axis of size 1.")
      .def("squeeze", squeeze, "x"_a, "axis"_a, "A view without an axis of size 1.")
      .def("split", nb::overload_cast<const Tensor&, std::int64_t, int>(split), "x"_a, "parts"_a,
           "axis"_a = 0, "Views of so many equal parts.")
      .def("split", nb::overload_cast<const Tensor&, const Sizes&, int>(split), "x"_a, "sizes"_a,
           "axis"_a = 0, "Views of parts of these sizes.")
      .def("storage_view", storage_view, "x"_a,
           "All of the storage that `x` is a view of, as a vector.");
}

void bind_moves(nb::module_& module) {
  const auto out = "out"_a = nb::none();
  module
      .def("copy_", copy_, "to"_a, "source"_a, unlocked,
           "Copies, broadcasts and converts, also between workers. It returns `to`.")
      .def("clone", nb::overload_cast<const Tensor&>(troupe::clone), "x"_a, unlocked,
           "A new, contiguous copy.")
      .def("contiguous", contiguous, "x"_a, unlocked, "`x` if it is contiguous, or else a clone.")
      .def("cast", troupe::cast, "x"_a, enum_argument("dtype"), unlocked,
           "A new tensor of another type. Floats go to integers by truncating and saturating.")
      .def("fill_", fill_, "x"_a, "value"_a, unlocked, "Sets every element.")
      .def("arange_", arange_, "x"_a, "start"_a = 0, "step"_a = 1, unlocked,
           "x[i] = start + i step.")
      .def("empty_like", empty_like, "x"_a, unlocked,
           "Uninitialised, with its shape, type and worker.")
      .def("gather_rows", gather_rows, "table"_a, "indices"_a, nb::kw_only(), out, unlocked,
           "table[indices].")
      .def("scatter_rows_", scatter_rows_, "table"_a, "indices"_a, "rows"_a, unlocked,
           "table[indices] = rows. Of repeated indices, the last counts.")
      .def("scatter_add_rows_", scatter_add_rows_, "table"_a, "indices"_a, "rows"_a, unlocked,
           "table[indices] += rows. Repeated indices all count.")
      .def("gather", troupe::gather, "x"_a, "axis"_a, "index"_a, nb::kw_only(), out, unlocked,
           "Along axis 1, for example, out[i, j] = x[i, index[i, j]].")
      .def("scatter_add", scatter_add, "x"_a, "axis"_a, "index"_a, "src"_a, nb::kw_only(), out,
           unlocked, "A copy of x, with each value added where `gather` would have read it.")
      .def("index_select", index_select, "x"_a, "axis"_a, "index"_a, nb::kw_only(), out, unlocked,
           "The slices along an axis that a vector of indices names.")
      .def("index_by", index_by, "x"_a, "indices"_a, "axis"_a = 0, nb::kw_only(), out, unlocked,
           "x[:, i, j], for the indices [i, j] and the axis 1.")
      .def("index_put_", index_put_, "x"_a, "indices"_a, "values"_a, nb::kw_only(), "axis"_a = 0,
           unlocked, "Overwrites what `index_by` would read.")
      .def("one_hot", one_hot, "labels"_a, "classes"_a, nb::kw_only(), out, unlocked,
           "A new last axis of zeros, with a 1 at each label.")
      .def("concatenate", concatenate, "parts"_a, "axis"_a = 0, nb::kw_only(), out, unlocked,
           "Joins tensors along an axis.")
      .def("expand_frames", expand_frames, "x"_a, "context"_a, nb::kw_only(), out, unlocked,
           "Puts each row's neighbours beside it.")
      .def("rearrange_frames", rearrange_frames, "x"_a, "step"_a, nb::kw_only(), out, unlocked,
           "Interleaves the equal blocks of each row.");
}

void bind_arranging(nb::module_& module) {
  using Sizes = OneOrSeveral<std::int64_t>;
  const auto out = "out"_a = nb::none();
  module
      .def("stack", stack, "parts"_a, "axis"_a = 0, nb::kw_only(), out, unlocked,
           "Joins tensors of one shape along a new axis.")
      .def(
          "flip",
          [](const Tensor& x, const OneOrSeveral<int>& axis, const Into& out) {
            return flip(x, listed(axis), out);
          },
          "x"_a, "axis"_a, nb::kw_only(), out, unlocked, "Reverses one axis or several.")
      .def(
          "roll",
          [](const Tensor& x, const Sizes& shifts, const std::optional<OneOrSeveral<int>>& axis,
             const Into& out) {
            return roll(x, listed(shifts), axis ? listed(*axis) : std::vector<int>(), out);
          },
          "x"_a, "shifts"_a, "axis"_a = nb::none(), nb::kw_only(), out, unlocked,
          "Moves the elements on. Those that leave at the end come in at the start.")
      .def("repeat", repeat, "x"_a, "counts"_a, nb::kw_only(), out, unlocked,
           "So many copies of the whole along each axis, as NumPy's `tile`.")
      .def(
          "pad",
          [](const Tensor& x, const std::vector<std::int64_t>& amounts, const std::string& mode,
             Scalar value, const Into& out) {
            return pad(x, amounts,
                       named<Padding>("pad", mode, {"constant", "reflect", "replicate"}), value,
                       out);
          },
          "x"_a, "pad"_a, "mode"_a = "constant", "value"_a = 0, nb::kw_only(), out, unlocked,
          "As PyTorch's: two amounts for each axis, from the last on.")
      .def("tril", tril, "x"_a, "diagonal"_a = 0, nb::kw_only(), out, unlocked,
           "Zeros above this diagonal of the last two axes.")
      .def("triu", triu, "x"_a, "diagonal"_a = 0, nb::kw_only(), out, unlocked,
           "Zeros below this diagonal of the last two axes.");
}

}  // namespace

void bind_ops(nb::module_& module) {
  bind_views(module);
  bind_moves(module);
  bind_arranging(module);
  bind_reductions(module);
  const auto out = "out"_a = nb::none(), generator = "generator"_a = nb::none();
  module
      .def(
          "matmul",
          [](const Tensor& a, const Tensor& b, double alpha, double beta, std::optional<bool> tf32,
             std::optional<DType> type,
             const Into& out) { return matmul(a, b, {alpha, beta, tf32, type}, out); },
          "a"_a, "b"_a, nb::kw_only(), "alpha"_a = 1.0, "beta"_a = 0.0, "tf32"_a = nb::none(),
          enum_argument("dtype") = nb::none(), out, unlocked, "alpha (a @ b) + beta out.")
      .def(
          "quantize",
          [](const Tensor& x, DType dtype) {
            const Quantized result = quantize(x, dtype);
            return std::pair(result.values, result.scale);
          },
          "x"_a, enum_argument("dtype") = DType::e4m3, unlocked,
          "8-bit floats, and the f32 scalar that they are to be multiplied by.")
      .def(
          "scaled_matmul",
          [](const Tensor& a, const Tensor& b, const Tensor& scale_a, const Tensor& scale_b,
             const std::optional<Tensor>& bias, std::optional<DType> dtype, const Into& out) {
            return scaled_matmul(a, b, scale_a, scale_b, {bias.value_or(Tensor()), dtype}, out);
          },
          "a"_a, "b"_a, "scale_a"_a, "scale_b"_a, "bias"_a = nb::none(), nb::kw_only(),
          enum_argument("dtype") = nb::none(), out, unlocked,
          "(a scale_a) @ (b scale_b) + bias, for 8-bit floats.")
      .def(
          "einsum",
          [](const std::string& equation, const nb::args& given, const Into& out) {
            Tensors operands;
            if (!nb::try_cast(given.size() == 1 ? nb::object(given[0]) : nb::object(given),
                              operands))
              throw nb::type_error("einsum: the operands must be tensors");
            const Unlocked while_sending;
            return einsum(equation, operands, out);
          },
          "equation"_a, "operands"_a, out,
          nb::sig("def einsum(equation: str, *operands: Tensor | collections.abc.Sequence[Tensor], "
                  "out: Tensor | None = None) -> Tensor"),
          "As NumPy's, for floating types. It multiplies from left to right.")
      .def("random_", random_, "x"_a, "distribution"_a, generator, unlocked,
           "Fills it, from `generator` or from its worker's own.")
      .def(
          "sample",
          [](const Tensor& logits, double temperature, std::optional<std::int64_t> top_k,
             Generator* generator,
             const Into& out) { return sample(logits, {temperature, top_k}, generator, out); },
          "logits"_a, nb::kw_only(), "temperature"_a = 1.0, "top_k"_a = nb::none(), generator, out,
          unlocked, "Draws a position along the last axis, by the softmax of the logits.");
}

}  // namespace troupe::python
