// How a thin product is cut into blocks.
#include "kernels/cuda/hopper/thin_product.cuh"

namespace troupe::detail::kernels::hopper {
namespace {

CUtensorMap map_of_rows(View matrix, Index rows, Index stride, Index length, unsigned box_rows) {
  matrix.layout = {.shape = {1, 1, rows, length}, .strides = {0, 0, stride, 1}};
  return map_of(matrix, {1, 1, box_rows, ThinShape::step}, /*is_swizzled=*/box_rows > 1);
}

// Adding up parts takes about as long as eight steps, so blocks share SMs only for longer sums.
int parts_for(Index tiles, Index steps, Index sms) {
  int parts = 1;
  for (const int more : {2, 4, 8}) {
    if (steps >= Index{2} * more && tiles * more <= (steps >= Index{16} * more ? 2 * sms : sms))
      parts = more;
  }
  return parts;
}

}  // namespace

template <class T>
bool try_thin_tiles(Queue& queue, const op::ThinProducts& products,
                    const op::ViewsOf<op::ThinProducts>& views) {
  const auto data = [](const View* view) { return view != nullptr ? view->as<T>() : nullptr; };
  const View& x = *views.a;
  const Index length = x.size(2);
  if (!is_present() || (x.size(1) > 1 && x.stride(1) < length)) return false;
  ThinTiles<T> job{
      .weights = {},
      .x = map_of_rows(x, x.size(1), x.stride(1), length, ThinShape::rows),
      .gain = views.gain != nullptr ? map_of_rows(*views.gain, 1, 0, length, 1) : CUtensorMap{},
      .matrices = {},
      .added = data(views.added),
      .added_stride = views.added != nullptr ? views.added->stride(1) : 0,
      .rows = static_cast<int>(x.size(1)),
      .length = static_cast<int>(length),
      .alpha = static_cast<float>(products.alpha),
      .epsilon = static_cast<float>(products.epsilon),
      .epilogue = products.epilogue,
      .normalises = products.normalises,
      .gates = products.ending == op::ThinProducts::Ending::gates,
      .has_constant_weights = products.has_constant_weights};
  int tiles = 0;
  for (int i = 0; i < products.count; ++i) {
    const View *out = views.outs.at(i), &weights = *views.bs.at(i);
    job.weights.at(i) =
        map_of_rows(weights, weights.size(2), weights.stride(2), length, ThinShape::columns / 2);
    job.matrices.at(i) = {data(out), data(views.biases.at(i)), out != nullptr ? out->stride(1) : 0,
                          static_cast<int>(weights.size(2))};
    if (out == nullptr) continue;
    job.matrices.at(i).first_tile = tiles;
    tiles += static_cast<int>(divide_up(weights.size(2), ThinShape::columns / (job.gates ? 2 : 1)));
  }
  const int parts = parts_for(tiles, divide_up(length, ThinShape::step), queue.sm_count());
  const std::array kernels{thin_tiles<T, 1>, thin_tiles<T, 2>, thin_tiles<T, 4>, thin_tiles<T, 8>};
  launch_kernel(queue, kernels.at(std::countr_zero(static_cast<unsigned>(parts))),
                {static_cast<unsigned>(tiles * parts), ThinShape::threads, ThinShape::shared_bytes},
                job);
  return true;
}

template bool try_thin_tiles<Half>(Queue&, const op::ThinProducts&,
                                   const op::ViewsOf<op::ThinProducts>&);
template bool try_thin_tiles<BFloat16>(Queue&, const op::ThinProducts&,
                                       const op::ViewsOf<op::ThinProducts>&);

}  // namespace troupe::detail::kernels::hopper
