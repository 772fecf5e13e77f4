attributes #0 = { nounwind }

define internal i1 @is_processor_supported() #0 {
  ret i1 true
}
