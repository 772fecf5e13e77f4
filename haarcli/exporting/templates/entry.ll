; The exported functions. They check what C cannot express as a type, and call `kernels.detect_objects`.
; The attributes #0 let them run on a processor that the kernels do not support.

@data = internal constant [$data_size x i8] c"$data", align 64

declare i64 @detect_objects(ptr)
$declarations

$processor_check

define internal void @store_word(ptr %words, i32 %index, i64 %value) #0 {
  %address = getelementptr i64, ptr %words, i32 %index
  store i64 %value, ptr %address
  ret void
}

define internal void @store_integer(ptr %words, i32 %index, i32 %value) #0 {
  %word = sext i32 %value to i64
  call void @store_word(ptr %words, i32 %index, i64 %word)
  ret void
}

define internal void @store_pointer(ptr %words, i32 %index, ptr %pointer) #0 {
  %word = ptrtoint ptr %pointer to i64
  call void @store_word(ptr %words, i32 %index, i64 %word)
  ret void
}

; 0 unless both sides are positive and the pixel count is within the limit
define internal i64 @compute_workspace_size(i32 %width, i32 %height) #0 {
  %columns = sext i32 %width to i64
  %rows = sext i32 %height to i64
  %pixel_count = mul i64 %columns, %rows
  %has_columns = icmp sgt i64 %columns, 0
  %last_pixel = sub i64 %pixel_count, 1
  %is_within_limit = icmp ult i64 %last_pixel, $max_pixel_count
  %is_valid = and i1 %has_columns, %is_within_limit
  %image_size = mul i64 %pixel_count, $bytes_per_pixel
  %size = add i64 %image_size, $fixed_size
  %result = select i1 %is_valid, i64 %size, i64 0
  ret i64 %result
}

define $size_type @haar_get_workspace_size(i32 %width, i32 %height) #0 {
  %size = call i64 @compute_workspace_size(i32 %width, i32 %height)
  %pointer = inttoptr i64 %size to ptr
  %result = ptrtoint ptr %pointer to $size_type
  ret $size_type %result
}

define ptr @haar_get_label(i32 %label) #0 {
  %is_valid = icmp ult i32 %label, $label_count
  br i1 %is_valid, label %valid, label %invalid
valid:
  %address = getelementptr i32, ptr getelementptr (i8, ptr @data, i32 $label_offsets), i32 %label
  %offset = load i32, ptr %address
  %text = getelementptr i8, ptr @data, i32 %offset
  ret ptr %text
invalid:
  ret ptr null
}

define i32 @haar_detect(
    ptr %pixels, i32 %width, i32 %height, i32 %stride, i32 %channels, ptr %workspace, ptr %results, i32 %capacity
) #0 {
  %bases = alloca i64, i32 $base_count
  %words = alloca i64, i32 15
  %size = call i64 @compute_workspace_size(i32 %width, i32 %height)
  %has_size = icmp ne i64 %size, 0
  %has_pixels = icmp ne ptr %pixels, null
  %has_workspace = icmp ne ptr %workspace, null
  %has_results = icmp ne ptr %results, null
  %has_image = and i1 %has_size, %has_pixels
  %has_memory = and i1 %has_workspace, %has_results
  %is_valid = and i1 %has_image, %has_memory
  br i1 %is_valid, label %valid, label %invalid
valid:
  %is_supported = call i1 @is_processor_supported()
  br i1 %is_supported, label %supported, label %unsupported
supported:
  %address = ptrtoint ptr %workspace to i32
  %negated = sub i32 0, %address
  %padding = and i32 %negated, 63
  %aligned = getelementptr i8, ptr %workspace, i32 %padding
  %aligned_size = sub i64 %size, 64
  call void @store_word(ptr %bases, i32 0, i64 0)
  call void @store_pointer(ptr %bases, i32 1, ptr @data)
  call void @store_pointer(ptr %bases, i32 2, ptr %aligned)
$function_stores
  call void @store_pointer(ptr %words, i32 0, ptr %pixels)
  call void @store_integer(ptr %words, i32 1, i32 %width)
  call void @store_integer(ptr %words, i32 2, i32 %height)
  call void @store_integer(ptr %words, i32 3, i32 %stride)
  call void @store_integer(ptr %words, i32 4, i32 %channels)
  call void @store_pointer(ptr %words, i32 5, ptr %aligned)
  call void @store_word(ptr %words, i32 6, i64 %aligned_size)
  call void @store_pointer(ptr %words, i32 7, ptr %results)
  call void @store_integer(ptr %words, i32 8, i32 %capacity)
  call void @store_pointer(ptr %words, i32 9, ptr %bases)
$constant_stores
  %count = call i64 @detect_objects(ptr %words)
  %result = trunc i64 %count to i32
  ret i32 %result
invalid:
  ret i32 -1
unsupported:
  ret i32 -4
}
