// Two workers, a copy between them, and an all-reduce.
#include <iostream>

#include <troupe/troupe.hpp>
using namespace troupe;

int main() {
  Runtime runtime({.workers = 2});  // Runtime{}: one worker per GPU, or host workers
  Worker a = runtime.worker(0), b = runtime.worker(1);

  Tensor x = a.upload(std::vector<float>{1, 2, 3, 4, 5, 6}, {2, 3});
  Tensor y = matmul(x, transpose(x));  // checks shapes, sends a message, returns at once
  Tensor z = softmax(y.to(b));         // over the last axis, on b, ordered after the copy
  Tensor w = a.full({2, 2}, 1.0, DType::f32);
  add_(w, y);          // a trailing underscore: in place
  all_reduce({w, z});  // sums in place, among exactly these tensors
  Tensor top = max(z, /*axis=*/1), best = argmax(z, /*axis=*/1);

  Future<std::vector<float>> result = top.download<float>();
  std::vector<float> values = result.get();  // the only wait; throws if anything upstream failed
  std::cout << values[0] << ' ' << values[1] << '\n';  // 34 79
}
