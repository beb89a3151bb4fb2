// ONNX's RoiAlign, with one thread for each element of the result. It computes in fp32.
#include <cuda_fp16.h>

// The two pixels on one axis between which a sample lies, and the weight of the second.
struct Between {
  int low, high;
  float weight;
};

// False for a sample that is more than a pixel outside the image, which counts as zero.
__device__ bool locate(float position, int size, Between& found) {
  if (!(position >= -1 && position <= size)) return false;
  position = fmaxf(position, 0);
  found.low = min(static_cast<int>(position), size - 1);
  found.high = min(found.low + 1, size - 1);
  found.weight = found.high == found.low ? 0 : position - found.low;
  return true;
}

// The samples of one bin along one axis.
struct Samples {
  __device__ Samples(float begin, float end, int bin, int bins, int ratio, bool half_pixel, int size) {
    const float extent = half_pixel ? end - begin : fmaxf(end - begin, 1);
    width = extent / bins;
    start = begin + bin * width;
    count = ratio > 0 ? ratio : static_cast<int>(ceilf(width));
    // Those far outside the image are skipped, so that a huge box takes no longer than the image does.
    first = 0;
    last = count;
    if (ratio <= 0 && count > size + 4) {
      first = static_cast<int>(fminf(fmaxf((-2 - start) / width * count - 1, 0), count));
      last = static_cast<int>(min(0LL + count, first + 2LL * size + 16));
    }
  }
  __device__ float at(int index) const { return start + (index + 0.5f) * width / count; }

  float start, width;
  int count, first, last;
};

// Boxes from `valid` on give zeros, and one whose image does not exist gives NaN.
template <class Element>
__global__ void __launch_bounds__(256)
    roi_align(Element* y, const Element* x, const float* rois, const long long* images,
              const long long* valid, int batch, int channels, int height, int width, long long boxes,
              int output_height, int output_width, int sampling_ratio, float spatial_scale, int half_pixel,
              int takes_max) {
  const long long index = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  const long long plane = index / output_width / output_height, box = plane / channels;
  if (box >= boxes) return;
  const long long image = images[box];
  if (box >= *valid || image < 0 || image >= batch || height == 0 || width == 0) {
    y[index] = box >= *valid ? 0.0f : __int_as_float(0x7fc00000);
    return;
  }
  const float* const roi = rois + 4 * box;
  const float shift = half_pixel ? 0.5f : 0;
  const Samples rows(roi[1] * spatial_scale - shift, roi[3] * spatial_scale - shift,
                     index / output_width % output_height, output_height, sampling_ratio, half_pixel, height);
  const Samples columns(roi[0] * spatial_scale - shift, roi[2] * spatial_scale - shift, index % output_width,
                        output_width, sampling_ratio, half_pixel, width);
  x += (image * channels + plane % channels) * height * width;

  const bool skips = rows.last - rows.first < rows.count || columns.last - columns.first < columns.count;
  float sum = 0, largest = skips || rows.count <= 0 || columns.count <= 0 ? 0 : -__int_as_float(0x7f800000);
  for (int row = rows.first; row < rows.last; ++row) {
    for (int column = columns.first; column < columns.last; ++column) {
      Between down, across;
      if (!locate(rows.at(row), height, down) || !locate(columns.at(column), width, across)) {
        largest = fmaxf(largest, 0);
        continue;
      }
      const Element *upper = x + 1LL * down.low * width, *lower = x + 1LL * down.high * width;
      const float a = (1 - down.weight) * (1 - across.weight) * static_cast<float>(upper[across.low]);
      const float b = (1 - down.weight) * across.weight * static_cast<float>(upper[across.high]);
      const float c = down.weight * (1 - across.weight) * static_cast<float>(lower[across.low]);
      const float d = down.weight * across.weight * static_cast<float>(lower[across.high]);
      sum += a + b + c + d;
      // ONNX takes the largest of the weighted corners, and not of their sums.
      largest = fmaxf(largest, fmaxf(fmaxf(a, b), fmaxf(c, d)));
    }
  }
  y[index] = takes_max ? largest : sum / fmaxf(1.0f * rows.count * columns.count, 1);
}
