// Sums a file of 64-bit integers in 64 MiB of memory, from C.
#include <inttypes.h>
#include <memferry/memferry.h>
#include <stdio.h>

int main(int count, char** arguments) {
  if (count != 2) {
    fputs("usage: sum_file FILE\n", stderr);
    return 2;
  }
  const memferry_stream_options options = {.struct_size = sizeof options, .row_size = 8, .budget = 64 << 20};
  memferry_error error;
  memferry_buffer* file = NULL;
  memferry_stream* stream = NULL;
  memferry_tile tile;
  uint64_t sum = 0;

  memferry_status status = memferry_buffer_open(arguments[1], false, &file, &error);
  if (status == MEMFERRY_OK) status = memferry_stream_open(file, &options, &stream, &error);
  while (status == MEMFERRY_OK && (status = memferry_stream_next(stream, &tile, &error)) == MEMFERRY_OK) {
    const uint64_t* numbers = memferry_buffer_data(tile.bytes);
    for (uint64_t row = 0; row < tile.stop - tile.start; ++row) sum += numbers[row];
    memferry_buffer_release(tile.bytes);
  }
  memferry_stream_release(stream);
  memferry_buffer_release(file);

  if (status != MEMFERRY_END) {
    fprintf(stderr, "%s\n", error.message);
    return 1;
  }
  printf("%" PRIu64 "\n", sum);
}
