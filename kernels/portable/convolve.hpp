// A convolution and its gradients, one element of the result at a time. It takes any shape and
// type, and needs no library.
#pragma once

#include "kernels/portable/rows.hpp"

namespace troupe::detail::kernels {

/// One axis of a convolution.
struct ConvolvedAxis {
  ConvolvedAxis(const op::Convolve& convolve, const op::ViewsOf<op::Convolve>& views, int axis)
      : pixels(views.image.size(axis + 1)),
        taps(views.filter.size(axis + 1)),
        windows(views.response.size(axis + 1)),
        slide(convolve.slides.at(axis)) {}

  /// That a window's tap falls on, or -1 for padding.
  TROUPE_SHARED Index pixel_of(Index window, Index tap) const {
    const Index pixel = (window * slide.stride) - slide.padding + (tap * slide.dilation);
    return pixel >= 0 && pixel < pixels ? pixel : -1;
  }
  /// Whose tap falls on this pixel, or -1 for none.
  TROUPE_SHARED Index window_of(Index pixel, Index tap) const {
    const Index start = pixel + slide.padding - (tap * slide.dilation);
    return start >= 0 && start % slide.stride == 0 && start / slide.stride < windows
               ? start / slide.stride
               : -1;
  }

  Index pixels, taps, windows;
  op::Slide slide;
};

struct ConvolutionSizes {
  ConvolutionSizes(const op::Convolve& convolve, const op::ViewsOf<op::Convolve>& views)
      : down(convolve, views, 0),
        across(convolve, views, 1),
        batch(views.image.size(0)),
        channels(views.image.size(3)),
        outputs(views.response.size(3)),
        group_channels(channels / convolve.groups),
        group_outputs(outputs / convolve.groups) {}

  // Each gives the offset of the first element along the last axis.
  TROUPE_SHARED Index in_image(Index sample, Index y, Index x) const {
    return ((((sample * down.pixels) + y) * across.pixels) + x) * channels;
  }
  TROUPE_SHARED Index in_filter(Index output, Index y, Index x) const {
    return ((((output * down.taps) + y) * across.taps) + x) * group_channels;
  }
  TROUPE_SHARED Index in_response(Index sample, Index y, Index x) const {
    return ((((sample * down.windows) + y) * across.windows) + x) * outputs;
  }

  ConvolvedAxis down, across;
  Index batch, channels, outputs, group_channels, group_outputs;
};

template <class T>
struct Convolution : ConvolutionSizes {
  T *image, *filter, *response;
};

template <class T>
struct ResponseElement : Convolution<T> {
  TROUPE_SHARED void operator()(Index job) const {
    const ConvolutionSizes& sizes = *this;
    const PlaneElement at(job, sizes.down.windows, sizes.across.windows, sizes.outputs);
    const T* group = this->image + (at.inner / sizes.group_outputs * sizes.group_channels);
    Wide<T> total = 0;
    for (Index i = 0; i < sizes.down.taps; ++i) {
      const Index y = sizes.down.pixel_of(at.y, i);
      for (Index j = 0; y >= 0 && j < sizes.across.taps; ++j) {
        const Index x = sizes.across.pixel_of(at.x, j);
        for (Index c = 0; x >= 0 && c < sizes.group_channels; ++c)
          total += widen(group[sizes.in_image(at.outer, y, x) + c]) *
                   widen(this->filter[sizes.in_filter(at.inner, i, j) + c]);
      }
    }
    this->response[job] = narrow<T>(total);
  }
};

template <class T>
struct ImageElement : Convolution<T> {
  TROUPE_SHARED void operator()(Index job) const {
    const ConvolutionSizes& sizes = *this;
    const PlaneElement at(job, sizes.down.pixels, sizes.across.pixels, sizes.channels);
    const Index first = at.inner / sizes.group_channels * sizes.group_outputs;
    const T* taps = this->filter + (at.inner % sizes.group_channels);
    Wide<T> total = 0;
    for (Index i = 0; i < sizes.down.taps; ++i) {
      const Index y = sizes.down.window_of(at.y, i);
      for (Index j = 0; y >= 0 && j < sizes.across.taps; ++j) {
        const Index x = sizes.across.window_of(at.x, j);
        for (Index output = first; x >= 0 && output < first + sizes.group_outputs; ++output)
          total += widen(this->response[sizes.in_response(at.outer, y, x) + output]) *
                   widen(taps[sizes.in_filter(output, i, j)]);
      }
    }
    this->image[job] = narrow<T>(total);
  }
};

/// A team shares out the rows of the response.
template <class T>
struct FilterElement : Convolution<T> {
  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index job) const {
    const ConvolutionSizes& sizes = *this;
    const PlaneElement at(job, sizes.down.taps, sizes.across.taps, sizes.group_channels);
    const T* channel =
        this->image + (at.outer / sizes.group_outputs * sizes.group_channels) + at.inner;
    typename Team::template Total<Wide<T>> total = 0;
    for (Index row = team.lane; row < sizes.batch * sizes.down.windows; row += team.size) {
      const Index sample = row / sizes.down.windows, i = row % sizes.down.windows,
                  y = sizes.down.pixel_of(i, at.y);
      for (Index j = 0; y >= 0 && j < sizes.across.windows; ++j) {
        if (const Index x = sizes.across.pixel_of(j, at.x); x >= 0)
          total += widen(this->response[sizes.in_response(sample, i, j) + at.outer]) *
                   widen(channel[sizes.in_image(sample, y, x)]);
      }
    }
    total = team.sum(total);
    if (team.lane == 0) this->filter[job] = narrow<T>(static_cast<Wide<T>>(total));
  }
};

template <class Machine>
void run(Machine& machine, const op::Convolve& convolve, Views views, Flag* /*flag*/) {
  const op::ViewsOf<op::Convolve> own = named(convolve, views);
  const Index count = views[0].layout.count();
  with_floating(own.image.type, [&]<class T>(T) {
    const Convolution<T> job{
        {convolve, own}, own.image.as<T>(), own.filter.as<T>(), own.response.as<T>()};
    if (convolve.result == op::Convolve::response) {
      machine.each(count, ResponseElement<T>{job});
    } else if (convolve.result == op::Convolve::image) {
      machine.each(count, ImageElement<T>{job});
    } else {
      machine.rows(count, job.batch * job.down.windows, FilterElement<T>{job});
    }
  });
}

}  // namespace troupe::detail::kernels
